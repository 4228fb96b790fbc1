//! NCCL's profiler plugins, versions 1 to 8: their functions, and how each version lays out an event.

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::transmute;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::plugins::{self, Opened};
use crate::{Error, Result, settings};

/// How the plugin is found.
pub static PROFILER: plugins::Kind =
    plugins::Kind { word: "profiler", setting: &settings::PROFILER_PLUGIN, symbol: "ncclProfiler_v", versions: 1..=8 };

/// The types of event that the plugin wants. As in NCCL there is one for the process, which it may change at any time.
static MASK: AtomicI32 = AtomicI32::new(0);
/// Plugins count on communicators starting and ending one at a time.
static TURN: Mutex<()> = Mutex::new(());

const GROUP: i32 = 1;
const COLLECTIVE: i32 = 1 << 1;
const MESSAGE: i32 = 1 << 2;
const PROXY_OPERATION: i32 = 1 << 3;
const PROXY_STEP: i32 = 1 << 4;
const GROUP_API: i32 = 1 << 8;
const COLLECTIVE_API: i32 = 1 << 9;
const MESSAGE_API: i32 = 1 << 10;
const LAUNCH: i32 = 1 << 11;
/// What lies below a call: proxy events, and those of kernels and net plugins, which are never sent.
const BELOW: i32 = PROXY_OPERATION | PROXY_STEP | 1 << 6 | 1 << 7;

/// Something that a plugin knows by number in version 1, and by name since.
#[derive(Clone, Copy)]
pub struct Named(pub u8, pub &'static CStr);

/// A call, in NCCL's terms.
#[derive(Clone, Copy)]
pub struct Task {
    pub function: Named,
    pub is_message: bool,
    pub sequence: u64,
    pub input: usize,
    pub output: usize,
    pub count: usize,
    pub bytes: usize,
    pub root: c_int,
    pub datatype: Named,
    pub op: u32,
    pub channels: u8,
    pub algorithm: Named,
    pub protocol: Named,
    pub stream: usize,
}

/// What starts.
#[derive(Clone, Copy)]
pub enum Event<'a> {
    /// The user's group, and whether it is being captured. From version 5.
    GroupApi(bool),
    /// The user's call, likewise.
    TaskApi(&'a Task, bool),
    /// A launch on a stream. From version 5.
    Launch(usize),
    /// The running of a group.
    Group,
    /// The running of a call, with its group.
    Task(&'a Task, Handle),
    /// What a call sends over the network to one peer.
    ProxyOperation { channel: u8, peer: c_int, steps: c_int, chunk: c_int },
    /// One write of those, by its number.
    ProxyStep(c_int),
}

/// What has happened to an event.
#[derive(Clone, Copy)]
pub enum State {
    /// The user's group has been opened.
    Opened,
    /// It is being closed.
    Closing,
    /// A proxy operation has begun.
    InProgress,
    /// A step is sending so many bytes.
    Sending(usize),
    /// A proxy operation has sent so many bytes in so many steps.
    Sent(usize, c_int),
}

/// A plugin's name for an event; 0 if it did not want it.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Handle(usize);

/// Every version's table. The last arguments that only newer versions have do no harm to the older.
#[derive(Clone, Copy)]
#[repr(C)]
struct Functions {
    name: usize,
    init: usize,
    start: unsafe extern "C" fn(usize, &mut usize, &mut [u64; 32]) -> c_int,
    stop: unsafe extern "C" fn(usize, &mut [u64; 32]) -> c_int,
    record: unsafe extern "C" fn(usize, c_int, &mut [u64; 32]) -> c_int,
    end: unsafe extern "C" fn(usize) -> c_int,
}

type InitV1 = unsafe extern "C" fn(&mut usize, *mut c_int) -> c_int;
type InitV4 = unsafe extern "C" fn(&mut usize, *mut c_int, *const c_char, u64, c_int, c_int, c_int, usize) -> c_int;
type InitV5 = unsafe extern "C" fn(
    &mut usize,
    u64,
    *mut c_int,
    *const c_char,
    c_int,
    c_int,
    c_int,
    usize,
    &mut [u32; 2],
) -> c_int;

/// A loaded plugin.
pub struct Profiler {
    file: String,
    version: u32,
    functions: Functions,
}

/// Its context for one rank of a communicator.
pub struct Session {
    plugin: &'static Profiler,
    context: usize,
    name: CString,
    id: u64,
    rank: c_int,
    /// The clock with which version 8 wants events stamped.
    clock: Option<libc::clockid_t>,
}

impl Profiler {
    pub(super) fn load(rccl_first: bool) -> Result<Option<Self>> {
        PROFILER.load_or_from_net(rccl_first, |Opened { file, version, table }| {
            // SAFETY: the symbol is a table of that version, which is six pointers.
            unsafe {
                if (&*(table as *const [usize; 6]))[1..].contains(&0) {
                    return Err("lacks one of its five functions".into());
                }
                tracing::info!("the profiler plugin is {file} (v{version})");
                Ok(Self { file, version, functions: *(table as *const Functions) })
            }
        })
    }

    /// Tells it of a communicator. Its refusal is an error only if the user named it.
    pub fn open(&'static self, name: &str, id: u64, [nodes, ranks, rank]: [c_int; 3]) -> Result<Option<Session>> {
        let (name, init, log) = (CString::new(name).unwrap_or_default(), self.functions.init, plugins::logger());
        let (mut context, mut config, mask, _turn) = (0, [0; 2], MASK.as_ptr(), TURN.lock());
        // SAFETY: the version says which function it is, and the name and the mask outlive the context.
        let code = unsafe {
            match self.version {
                ..4 => transmute::<usize, InitV1>(init)(&mut context, mask),
                4 => transmute::<usize, InitV4>(init)(&mut context, mask, name.as_ptr(), id, nodes, ranks, rank, log),
                _ => transmute::<usize, InitV5>(init)(
                    &mut context,
                    id,
                    mask,
                    name.as_ptr(),
                    nodes,
                    ranks,
                    rank,
                    log,
                    &mut config,
                ),
            }
        };
        if code == 0 {
            let clock = [libc::CLOCK_MONOTONIC, libc::CLOCK_REALTIME].get(config[0].wrapping_sub(1) as usize).copied();
            return Ok(Some(Session { plugin: self, context, name, id, rank, clock }));
        }
        let why = format!("the profiler plugin {} does not start ({})", self.file, plugins::explain("init", code));
        tracing::info!("{why}");
        let Some((variable, _)) = PROFILER.setting.entry.given() else { return Ok(None) };
        Err(Error::Usage(format!("{why}: mend that, or set {variable} to none")))
    }
}

/// A C structure, filled field by field. What is not reached stays 0.
#[derive(Default)]
struct Fields([u64; 32], usize);

impl Fields {
    fn put<T: bytemuck::Pod>(&mut self, value: T) -> &mut Self {
        let at = self.1.next_multiple_of(align_of::<T>());
        self.1 = at + size_of::<T>();
        bytemuck::bytes_of_mut(&mut self.0)[at..self.1].copy_from_slice(bytemuck::bytes_of(&value));
        self
    }

    fn put_if<T: bytemuck::Pod>(&mut self, is_there: bool, value: T) -> &mut Self {
        if is_there { self.put(value) } else { self }
    }

    fn name(&mut self, version: u32, Named(number, name): Named) -> &mut Self {
        self.put_if(version == 1, number).put_if(version > 1, name.as_ptr() as usize)
    }
}

impl Session {
    /// Whether the plugin now wants proxy events.
    pub fn wants_proxy(&self) -> bool {
        MASK.load(Relaxed) & (PROXY_OPERATION | PROXY_STEP) != 0
    }

    /// Starts an event, if the plugin wants it or one below it.
    pub fn start(&self, event: Event, parent: Handle) -> Handle {
        let is_message = matches!(event, Event::Task(task, _) | Event::TaskApi(task, _) if task.is_message);
        let (task, task_api) = if is_message { (MESSAGE, MESSAGE_API) } else { (COLLECTIVE, COLLECTIVE_API) };
        let (kind, below) = match event {
            Event::GroupApi(_) => {
                (GROUP_API, COLLECTIVE_API | MESSAGE_API | LAUNCH | GROUP | COLLECTIVE | MESSAGE | BELOW)
            }
            Event::TaskApi(..) => (task_api, task | BELOW),
            Event::Launch(_) => (LAUNCH, 0),
            Event::Group => (GROUP, COLLECTIVE | MESSAGE | BELOW),
            Event::Task(..) => (task, BELOW),
            Event::ProxyOperation { .. } => (PROXY_OPERATION, PROXY_STEP),
            Event::ProxyStep(_) => (PROXY_STEP, 0),
        };
        let (version, mut handle) = (self.plugin.version, 0);
        if MASK.load(Relaxed) & (kind | below) == 0 || (version < 5 && kind >= GROUP_API) {
            return Handle(0);
        }
        let parent = match event {
            Event::Task(_, group) if version < 5 => group,
            _ => parent,
        };
        let mut fields = self.head(kind, parent);
        self.describe(event, &mut fields);
        // SAFETY: the fields are that version's descriptor.
        let code = unsafe { (self.plugin.functions.start)(self.context, &mut handle, &mut fields.0) };
        Handle(if code == 0 { handle } else { 0 })
    }

    /// What comes before a descriptor's union.
    fn head(&self, kind: i32, parent: Handle) -> Fields {
        let (mut fields, version) = (Fields::default(), self.plugin.version);
        fields.put_if(version < 5, kind as u8).put_if(version >= 5, kind as u64).put(parent.0).put([self.rank, 0]);
        self.stamp(&mut fields);
        fields
    }

    fn stamp(&self, fields: &mut Fields) {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call writes one `timespec`.
        self.clock.map(|clock| unsafe { libc::clock_gettime(clock, &mut time) });
        fields.put_if(self.plugin.version >= 8, [time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64, 0]);
    }

    fn describe(&self, event: Event, fields: &mut Fields) {
        let version = self.plugin.version;
        match event {
            Event::Group => fields,
            Event::GroupApi(is_captured) => fields.put(u8::from(is_captured)).put(1i32),
            Event::Launch(stream) => fields.put(stream),
            Event::TaskApi(task, is_captured) => {
                fields.name(version, task.function).put(task.count).name(version, task.datatype);
                fields.put_if(!task.is_message, task.root).put(task.stream).put(u8::from(is_captured))
            }
            Event::Task(task, group) if task.is_message => {
                fields.put_if(version < 4, self.name.as_ptr() as usize).put_if(version < 4, self.id);
                fields.name(version, task.function).put(task.input.max(task.output)).name(version, task.datatype);
                fields.put(task.count).put(task.root).put(task.channels).put(group.0)
            }
            Event::Task(task, group) => {
                fields.put_if(version < 4, self.name.as_ptr() as usize).put_if(version < 4, self.id).put(task.sequence);
                fields.name(version, task.function).put(task.input).put(task.output).put(task.count).put(task.root);
                fields.name(version, task.datatype).put_if(version == 1, task.op).put_if(version < 3, task.bytes);
                fields.put(task.channels).put(0u8).name(version, task.algorithm).name(version, task.protocol);
                fields.put_if(version >= 5, group.0).put_if(version >= 7, c"".as_ptr() as usize)
            }
            Event::ProxyOperation { channel, peer, steps, chunk } => {
                fields.put(std::process::id()).put(channel).put([peer, steps, chunk, 1])
            }
            Event::ProxyStep(step) => fields.put(step),
        };
    }

    /// Says what has happened to an event, by the numbers of `ncclProfilerEventState_t` that the version has for it.
    pub fn record(&self, event: Handle, state: State) {
        let (numbers, bytes, steps): (&[c_int], _, _) = match (state, self.plugin.version) {
            _ if event.0 == 0 => return,
            (State::Opened, _) => (&[23], 0, 0),
            (State::Closing, _) => (&[24], 0, 0),
            (State::InProgress, ..4) => (&[0], 0, 0),
            (State::InProgress, _) => (&[19], 0, 0),
            (State::Sending(_), ..4) => (&[8, 9], 0, 0),
            (State::Sending(bytes), _) => (&[8, 20, 9], bytes, 0),
            (State::Sent(bytes, steps), ..4) => (&[2, 3], bytes, steps),
            (State::Sent(..), _) => return,
        };
        for &number in numbers {
            let mut fields = Fields::default();
            self.stamp(&mut fields);
            // SAFETY: the event has not been stopped, and the fields are that version's arguments.
            unsafe { (self.plugin.functions.record)(event.0, number, &mut fields.put(bytes).put(steps).0) };
        }
    }

    /// Stops an event. It may still become a parent.
    pub fn stop(&self, event: Handle) {
        if event.0 != 0 {
            // SAFETY: each event is stopped once.
            unsafe { (self.plugin.functions.stop)(event.0, &mut self.head(0, Handle(0)).0) };
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _turn = TURN.lock();
        // SAFETY: the context is this plugin's, and is not used again.
        unsafe { (self.plugin.functions.end)(self.context) };
    }
}
