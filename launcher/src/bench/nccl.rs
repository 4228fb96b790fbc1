//! Any library with NCCL's ABI, opened by path so that several can share a process.

use std::cell::{Cell, OnceCell};
use std::ffi::{CStr, c_char, c_int};
use std::path::Path;

use farside::device::element::{DataType, Op};
use farside::gpu::Stream;
use farside::world::Team;
use farside::{Error, Rank, Result};

use super::case::{Case, Collective, ROOT, Slot};
use super::data::scalar;
use crate::words::TYPES;

/// A buffer, a stream or a handle.
type Address = usize;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

/// `NCCL_WIN_COLL_SYMMETRIC`.
const SYMMETRIC: c_int = 1;

/// `ncclScalarHostImmediate`.
const IMMEDIATE: c_int = 1;

macro_rules! functions {
    ($($name:ident($($type:ty),*) -> $result:ty;)*) => {
        /// Each is `None` if the library lacks it.
        #[allow(non_snake_case)]
        struct Functions {
            $($name: Option<unsafe extern "C" fn($($type),*) -> $result>,)*
        }

        impl Functions {
            fn find(library: &'static libloading::Library) -> Self {
                // SAFETY: the types are those of nccl.h, and the library stays loaded.
                Self { $($name: unsafe { library.get(stringify!($name).as_bytes()) }.ok().map(|found| *found),)* }
            }
        }
    };
}

functions! {
    ncclGetVersion(&mut c_int) -> c_int;
    ncclGetLastError(Address) -> *const c_char;
    ncclGetUniqueId(&mut UniqueId) -> c_int;
    ncclCommInitRank(&mut Address, c_int, UniqueId, Rank) -> c_int;
    ncclCommSplit(Address, c_int, c_int, &mut Address, Address) -> c_int;
    ncclRedOpCreatePreMulSum(&mut c_int, &[u8; 8], c_int, c_int, Address) -> c_int;
    ncclCommGetAsyncError(Address, &mut c_int) -> c_int;
    ncclCommDestroy(Address) -> c_int;
    ncclMemAlloc(&mut Address, usize) -> c_int;
    ncclCommWindowRegister(Address, Address, usize, &mut Address, c_int) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclAllReduce(Address, Address, usize, c_int, c_int, Address, Address) -> c_int;
    ncclReduceScatter(Address, Address, usize, c_int, c_int, Address, Address) -> c_int;
    ncclReduce(Address, Address, usize, c_int, c_int, Rank, Address, Address) -> c_int;
    ncclAllGather(Address, Address, usize, c_int, Address, Address) -> c_int;
    ncclAlltoAll(Address, Address, usize, c_int, Address, Address) -> c_int;
    ncclBroadcast(Address, Address, usize, c_int, Rank, Address, Address) -> c_int;
    ncclGather(Address, Address, usize, c_int, Rank, Address, Address) -> c_int;
    ncclScatter(Address, Address, usize, c_int, Rank, Address, Address) -> c_int;
    ncclSend(Address, usize, c_int, Rank, Address, Address) -> c_int;
    ncclRecv(Address, usize, c_int, Rank, Address, Address) -> c_int;
}

/// Calls one of the table's functions and checks what it returns.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr),*)) => {
        $library.check(stringify!($name), $library.functions.$name.map(|function| function($($argument),*)))
    };
}

pub struct Library {
    pub path: String,
    functions: Functions,
}

impl Library {
    /// Opens the library privately, so that its calls to itself do not reach another NCCL.
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: this looks a name up and uses nothing that it finds.
        if !unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"ncclAllReduce".as_ptr()) }.is_null() {
            return Err(Error::Usage("a preloaded NCCL would capture the libraries' calls: unset LD_PRELOAD".into()));
        }
        // SAFETY: the user asked for this library's code to be run.
        let library = unsafe { libloading::Library::new(path) }
            .map_err(|cause| Error::Usage(format!("{cause}: give the path of a libnccl.so.2 or librccl.so.1")))?;
        Ok(Self { path: path.display().to_string(), functions: Functions::find(Box::leak(Box::new(library))) })
    }

    /// The version that the library reports, such as `2.27.3`.
    pub fn version(&self) -> Result<String> {
        let mut code = 0;
        // SAFETY: it only writes `code`.
        unsafe { call!(self, ncclGetVersion(&mut code)) }?;
        Ok(format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100))
    }

    /// Makes a communicator of the team's ranks, on this thread's GPU. Collective.
    pub fn join(&self, team: &Team) -> Result<Communicator<'_>> {
        let mut id = UniqueId([0; 128]);
        if team.rank() == Rank(0) {
            // SAFETY: it only writes `id`.
            unsafe { call!(self, ncclGetUniqueId(&mut id)) }?;
        }
        let ids = team.all_gather(id.0.to_vec())?;
        id.0.copy_from_slice(&ids[0]);
        let mut handle = 0;
        // SAFETY: it only writes `handle`.
        unsafe { call!(self, ncclCommInitRank(&mut handle, team.size() as c_int, id, team.rank())) }?;
        Ok(Communicator::new(self, handle, team.rank()))
    }

    /// Makes one group of the calls of `work`. It ends the group also if they fail.
    pub fn group(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: these take nothing.
        unsafe {
            call!(self, ncclGroupStart())?;
            work().and(call!(self, ncclGroupEnd()))
        }
    }

    fn check(&self, function: &str, code: Option<c_int>) -> Result<()> {
        let code = code.ok_or_else(|| Error::Usage(format!("{} has no {function}", self.path)))?;
        if code == 0 {
            return Ok(());
        }
        // SAFETY: the communicator may be null, and the result is a string or null.
        let text = self
            .functions
            .ncclGetLastError
            .and_then(|function| unsafe { function(0).as_ref().map(|text| CStr::from_ptr(text)) });
        let cause = text.filter(|text| !text.is_empty()).unwrap_or(c"NCCL_DEBUG=WARN may say why").to_string_lossy();
        Err(Error::Remote(format!("{function} of {} gave error {code}: {cause}", self.path)))
    }
}

/// A communicator. One that is not destroyed ends with the process, which is the quick way after an error.
pub struct Communicator<'a> {
    library: &'a Library,
    handle: Address,
    pub rank: Rank,
    /// Its input and output in symmetric windows, or why there are none, once they have been asked for.
    windows: OnceCell<Result<[Address; 2], String>>,
    /// Its PreMulSum for each type that has needed one.
    scalings: [Cell<Option<c_int>>; TYPES.len()],
}

impl<'a> Communicator<'a> {
    fn new(library: &'a Library, handle: Address, rank: Rank) -> Self {
        Self { library, handle, rank, windows: OnceCell::new(), scalings: Default::default() }
    }

    /// Splits the even ranks from the odd. Collective.
    pub fn split(&self) -> Result<Self> {
        let (mut handle, rank) = (0, self.rank.0);
        // SAFETY: the handle is live, and without a configuration the new one is all that is written.
        unsafe { call!(self.library, ncclCommSplit(self.handle, rank as c_int % 2, rank as c_int, &mut handle, 0)) }?;
        Ok(Self::new(self.library, handle, Rank(rank / 2)))
    }

    /// Two buffers in symmetric windows, which last as long as the process. The first call, which is
    /// collective, fixes their size.
    pub fn windows(&self, bytes: usize) -> Result<[Address; 2]> {
        let window = || {
            let (mut buffer, mut window) = (0, 0);
            // SAFETY: the handle is live, and the window is the buffer that was just allocated.
            let made = unsafe {
                call!(self.library, ncclMemAlloc(&mut buffer, bytes)).and_then(|()| {
                    call!(self.library, ncclCommWindowRegister(self.handle, buffer, bytes, &mut window, SYMMETRIC))
                })
            };
            made.map(|()| buffer).map_err(|error| error.to_string())
        };
        self.windows.get_or_init(|| Ok([window()?, window()?])).clone().map_err(Error::Remote)
    }

    fn scaling(&self, datatype: DataType) -> Result<c_int> {
        let (known, factor) = (&self.scalings[datatype as usize], scalar(self.rank, datatype));
        let mut op = known.get().unwrap_or(0);
        if known.get().is_none() {
            // SAFETY: the handle is live, and the factor is copied at once.
            unsafe {
                call!(
                    self.library,
                    ncclRedOpCreatePreMulSum(&mut op, &factor, datatype as c_int, IMMEDIATE, self.handle)
                )
            }?;
            known.set(Some(op));
        }
        Ok(op)
    }

    /// Returns what issues one of the case's calls.
    ///
    /// # Safety
    /// That is only given slots of the case, which stay valid until the stream has passed the call.
    pub unsafe fn issuer(&self, case: &Case) -> Result<impl Fn(Slot, Stream) -> Result<()> + use<'a>> {
        use Collective::*;
        let (library, comm, has, collective) = (self.library, self.handle, &self.library.functions, case.collective);
        let (datatype, unit) = (case.datatype as c_int, case.datatype.bytes());
        let count = case.block_bytes() / unit;
        let op = match case.op {
            Some(Op::PreMulSum) => self.scaling(case.datatype)?,
            op => op.map_or(0, |op| op as c_int),
        };
        let [sends, receives] = case.messages(self.rank).unwrap_or_default();
        // SAFETY: the handle is live, and the caller vouches for the buffers and the stream.
        Ok(move |Slot { input, output, .. }, stream: Stream| unsafe {
            let stream = stream.0 as Address;
            match collective {
                AllReduce | StartUp | Split => {
                    call!(library, ncclAllReduce(input, output, count, datatype, op, comm, stream))
                }
                ReduceScatter => call!(library, ncclReduceScatter(input, output, count, datatype, op, comm, stream)),
                Reduce => call!(library, ncclReduce(input, output, count, datatype, op, ROOT, comm, stream)),
                AllGather => call!(library, ncclAllGather(input, output, count, datatype, comm, stream)),
                Broadcast => call!(library, ncclBroadcast(input, output, count, datatype, ROOT, comm, stream)),
                // Older libraries lack these three.
                AllToAll if has.ncclAlltoAll.is_some() => {
                    call!(library, ncclAlltoAll(input, output, count, datatype, comm, stream))
                }
                Gather if has.ncclGather.is_some() => {
                    call!(library, ncclGather(input, output, count, datatype, ROOT, comm, stream))
                }
                Scatter if has.ncclScatter.is_some() => {
                    call!(library, ncclScatter(input, output, count, datatype, ROOT, comm, stream))
                }
                AllToAll | Gather | Scatter | SendRecv | AllToAllV => library.group(|| {
                    for (peer, at) in &sends {
                        call!(library, ncclSend(input + at.start, at.len() / unit, datatype, *peer, comm, stream))?;
                    }
                    for (peer, at) in &receives {
                        call!(library, ncclRecv(output + at.start, at.len() / unit, datatype, *peer, comm, stream))?;
                    }
                    Ok(())
                }),
            }
        })
    }

    /// Fails if a call that was issued has failed since.
    pub fn check(&self) -> Result<()> {
        let mut code = 0;
        // SAFETY: the handle is live.
        unsafe { call!(self.library, ncclCommGetAsyncError(self.handle, &mut code)) }?;
        self.library.check("a collective", Some(code))
    }

    pub fn destroy(self) -> Result<()> {
        // SAFETY: the handle is live, and this is its last use.
        unsafe { call!(self.library, ncclCommDestroy(self.handle)) }
    }
}
