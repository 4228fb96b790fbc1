//! The buffers of collectives: private memory on the host, or this rank's symmetric memory.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::{Slice, Symmetric, Team};
use crate::{Error, Result};

/// What a collective reads: a borrowed slice, array or `Vec`, a `&`[`Symmetric`], or a [`Slice`] on this rank.
#[derive(Debug)]
pub struct Input<'a, T>(pub(super) Operand<'a, T>);

/// What a collective writes: a mutably borrowed slice, array or `Vec`, a `&`[`Symmetric`], or a [`Slice`] on this rank.
///
/// Private memory cannot be both an input and an output:
///
/// ```compile_fail,E0502
/// # let world = farside::World::init()?;
/// let mut data = [1, 2, 3];
/// world.all_reduce(&data, &mut data, farside::Op::Sum)?;
/// # Ok::<(), farside::Error>(())
/// ```
#[derive(Debug)]
pub struct Output<'a, T>(pub(super) Operand<'a, T>, PhantomData<&'a mut [T]>);

#[derive(Clone, Copy, Debug)]
pub(super) enum Operand<'a, T> {
    /// The address and length of elements that are borrowed for `'a`: mutably, in an `Output`.
    Private(usize, usize),
    Symmetric(Slice<'a, T>),
}

/// An operand without its type.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Buffer {
    /// As the rank's place addresses it if it is symmetric, else as the CPU does.
    pub address: usize,
    pub bytes: usize,
    pub memory: Memory,
}

/// It takes a whole word: the copy of a buffer with padding stalls, and a small collective then takes a quarter longer.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(usize)]
pub(super) enum Memory {
    #[default]
    Private,
    Symmetric,
}

impl<T: Pod> Operand<'_, T> {
    pub fn len(self) -> usize {
        match self {
            Self::Private(_, len) => len,
            Self::Symmetric(slice) => slice.len,
        }
    }

    /// Checks that it is `len` elements of this rank of `team`'s world. `what` names it.
    #[inline(always)]
    pub fn buffer(self, team: &Team, len: usize, what: impl Fn() -> String) -> Result<Buffer> {
        if self.len() != len {
            return Err(Error::Argument(format!("{} has {} elements, but needs {len}", what(), self.len())));
        }
        let (pe, bytes) = (&team.shared.pe, len * size_of::<T>());
        match self {
            Self::Private(address, _) => Ok(Buffer { address, bytes, memory: Memory::Private }),
            Self::Symmetric(slice) if std::ptr::eq(slice.shared, &*team.shared) && slice.rank == pe.all().rank() => {
                Ok(Buffer {
                    address: pe.heap().segment().local().address() + slice.offset,
                    bytes,
                    memory: Memory::Symmetric,
                })
            }
            Self::Symmetric(_) => Err(Error::Argument(format!("{} is on another rank, or in another world", what()))),
        }
    }
}

impl<T: Pod> Input<'_, T> {
    pub(super) fn to_vec(&self) -> Result<Vec<T>> {
        match self.0 {
            // SAFETY: the elements are borrowed.
            Operand::Private(address, len) => Ok(unsafe { std::slice::from_raw_parts(address as _, len) }.to_vec()),
            Operand::Symmetric(slice) => slice.to_vec(),
        }
    }
}

impl<T: Pod> Output<'_, T> {
    pub(super) fn fill(self, data: &[T]) -> Result<()> {
        match self.0 {
            Operand::Private(address, len) => {
                // SAFETY: the elements are mutably borrowed.
                unsafe { std::slice::from_raw_parts_mut(address as _, len) }.copy_from_slice(data);
                Ok(())
            }
            Operand::Symmetric(slice) => slice.put(0, data),
        }
    }
}

macro_rules! private {
    ($([$($generics:tt)*] $type:ty;)*) => {$(
        impl<'a, T: Pod, $($generics)*> From<&'a $type> for Input<'a, T> {
            fn from(data: &'a $type) -> Self {
                Self(Operand::Private(data.as_ptr() as usize, data.len()))
            }
        }

        impl<'a, T: Pod, $($generics)*> From<&'a mut $type> for Output<'a, T> {
            fn from(data: &'a mut $type) -> Self {
                Self(Operand::Private(data.as_mut_ptr() as usize, data.len()), PhantomData)
            }
        }
    )*};
}

private! { [] [T]; [] Vec<T>; [const N: usize] [T; N]; }

impl<'a, T: Pod> From<Slice<'a, T>> for Input<'a, T> {
    fn from(slice: Slice<'a, T>) -> Self {
        Self(Operand::Symmetric(slice))
    }
}

impl<'a, T: Pod> From<Slice<'a, T>> for Output<'a, T> {
    fn from(slice: Slice<'a, T>) -> Self {
        Self(Operand::Symmetric(slice), PhantomData)
    }
}

impl<'a, T: Pod> From<&'a Symmetric<T>> for Input<'a, T> {
    fn from(buffer: &'a Symmetric<T>) -> Self {
        buffer.local().into()
    }
}

impl<'a, T: Pod> From<&'a Symmetric<T>> for Output<'a, T> {
    fn from(buffer: &'a Symmetric<T>) -> Self {
        buffer.local().into()
    }
}
