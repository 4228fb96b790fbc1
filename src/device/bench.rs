//! The arguments of the benchmark's own kernels.

mirror! { "bench";
    structs {
        /// A part of a buffer that repeats a pattern.
        Repeat {
            /// The address of the part.
            at: u64,
            /// Its size.
            bytes: u64,
            /// The address of the pattern, on a 16-byte boundary.
            pattern: u64,
            /// The pattern's size, a multiple of 16.
            period: u32,
            /// Where in the pattern the part starts.
            start: u32,
            /// The address of a 64-bit count of bytes that differ, or 0 to write the pattern instead.
            differences: u64,
        }

        /// The product of a square matrix of floats with itself.
        Product {
            /// The address of the matrix, which the result follows.
            matrices: u64,
            /// How many rows it has.
            side: u64,
        }

        /// The least that a collective does.
        Floor {
            /// The address of what is read.
            input: u64,
            /// How many 16-byte words are read.
            reads: u64,
            /// The address of what is written.
            output: u64,
            /// How many 16-byte words are written.
            writes: u64,
            /// The address of this rank's 64-bit words: for each rank its flag, then for each rank the
            /// address of our flag there, then for each rank how many flags we have sent it.
            words: u64,
            /// How many ranks there are.
            ranks: u64,
        }
    }
}
