//! Rust's side of `device/`: the structures that both share.

#[macro_use]
mod mirror;

pub mod alarm;

#[doc(hidden)]
pub mod bench;

pub mod courier;

pub mod element;

pub mod plan;

pub mod proxy;

pub mod remote;

pub mod state;

/// The address of a `T` as a kernel sees it, which the CPU may be unable to read.
#[repr(transparent)]
pub struct Ptr<T>(pub usize, std::marker::PhantomData<fn() -> T>);

impl<T> Ptr<T> {
    /// No address.
    pub const NULL: Self = Self::at(0);

    /// The `T` at `address`.
    pub const fn at(address: usize) -> Self {
        Self(address, std::marker::PhantomData)
    }
}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Default for Ptr<T> {
    fn default() -> Self {
        Self::NULL
    }
}

impl<T> std::fmt::Debug for Ptr<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// A shared structure that the host sends to a GPU as it is.
///
/// # Safety
/// It has no padding.
pub unsafe trait Plain: Sized {
    /// Its bytes.
    fn bytes(&self) -> &[u8] {
        // SAFETY: without padding, every byte is initialised.
        unsafe { std::slice::from_raw_parts(std::ptr::from_ref(self).cast(), size_of::<Self>()) }
    }
}
