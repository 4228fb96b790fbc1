//! Finds and opens NCCL's and RCCL's plugin libraries of any kind, and takes what they log.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::ops::RangeInclusive;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::settings::Setting;
use crate::{Error, Result};

/// A kind of plugin.
pub struct Kind {
    /// As in `libnccl-net.so`.
    pub word: &'static str,
    /// The variable that names libraries.
    pub setting: &'static Setting<String>,
    /// The symbol of its table, without the version.
    pub symbol: &'static str,
    /// The versions that are understood.
    pub versions: RangeInclusive<u32>,
}

/// The newest table in a library, which stays loaded.
pub struct Opened {
    /// The name by which the library was opened.
    pub file: String,
    /// The table's version.
    pub version: u32,
    /// Its address.
    pub table: usize,
}

impl Kind {
    /// The first library that opens and that `start` accepts; else why there is none. `rccl_first` orders the vendors.
    ///
    /// Finding none is an error only if the variable names some.
    pub fn load<T>(&self, rccl_first: bool, start: impl Fn(Opened) -> Result<T, String>) -> Result<Result<T, String>> {
        let given = self.setting.entry.given();
        let names: Vec<_> = given.iter().flat_map(|(_, list)| list.split(',')).map(str::trim).collect();
        if let (Some((variable, _)), true) = (&given, names.iter().any(|name| name.eq_ignore_ascii_case("none"))) {
            return Ok(Err(format!("{variable} is none")));
        }
        let vendors = if rccl_first { ["rccl", "nccl"] } else { ["nccl", "rccl"] };
        let files = |ending: &str| vendors.map(|vendor| format!("lib{vendor}-{}{ending}.so", self.word)).to_vec();
        let spellings = |name: &&str| {
            let is_file = name.contains('/') || name.contains(".so");
            [vec![name.to_string()], if is_file { Vec::new() } else { files(&format!("-{name}")) }].concat()
        };
        let tried: Vec<_> = names.iter().filter(|name| !name.is_empty()).flat_map(spellings).collect();
        let (tried, mut faults) = (if given.is_some() { tried } else { files("") }, Vec::new());
        for file in &tried {
            match self.open(file).and_then(|opened| opened.map(&start).transpose()) {
                Ok(Some(plugin)) => return Ok(Ok(plugin)),
                Ok(None) => {}
                Err(fault) => faults.push(format!("{file} {fault}")),
            }
        }
        let absent = || format!("the loader finds none of {} (see LD_LIBRARY_PATH)", tried.join(", "));
        let why = if faults.is_empty() { absent() } else { faults.join("; ") };
        let Some((variable, list)) = &given else { return Ok(Err(why)) };
        Err(Error::Usage(format!("{variable} is {list:?}, but {why}: mend that, or set the variable to none")))
    }

    /// Like [`load`](Self::load). Unless the variable is set, the net plugin's library is tried last, as in NCCL.
    pub fn load_or_from_net<T>(
        &self,
        rccl_first: bool,
        start: impl Fn(Opened) -> Result<T, String>,
    ) -> Result<Option<T>> {
        let net = Self { word: "net", setting: &crate::settings::NET_PLUGIN, versions: self.versions.clone(), ..*self };
        let from_net = || self.setting.entry.given().is_none().then(|| net.load(rccl_first, &start).ok()?.ok())?;
        Ok(self.load(rccl_first, &start)?.ok().or_else(from_net))
    }

    /// Which library [`load_or_from_net`](Self::load_or_from_net) would try to start, if any.
    pub fn describe(&self) -> Result<Option<String>> {
        self.load_or_from_net(false, |Opened { file, version, .. }| Ok(format!("{file} (v{version})")))
    }

    /// None if there is no such file.
    fn open(&self, file: &str) -> Result<Option<Opened>, String> {
        // SAFETY: whoever installs or names a plugin trusts its code.
        let library = match unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) }.map_err(|it| it.to_string()) {
            Err(why) if why.starts_with(&format!("{file}: ")) && why.contains("No such file") => return Ok(None),
            // Its threads and exit handlers may outlive any use of it.
            opened => std::mem::ManuallyDrop::new(opened.map_err(|why| format!("does not load ({why})"))?),
        };
        let newest = self.versions.clone().rev().find_map(|version| {
            // SAFETY: only the symbol's address is taken.
            let table = unsafe { library.get::<usize>(format!("{}{version}", self.symbol).as_bytes()) }.ok()?;
            Some(Opened { file: file.into(), version, table: *table })
        });
        let (symbol, oldest, last) = (self.symbol, self.versions.start(), self.versions.end());
        newest.map(Some).ok_or_else(|| format!("exports none of {symbol}{oldest} to {symbol}{last}"))
    }
}

thread_local! {
    static WARNING: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Says that `call` gave the `ncclResult_t` `code`, with the last warning that a plugin logged on this thread.
pub fn explain(call: &str, code: c_int) -> String {
    let kinds = ["GPU error", "system error", "internal error", "invalid argument", "invalid usage", "remote error"];
    let kind =
        kinds.get((code as usize).wrapping_sub(1)).map_or_else(|| format!("error {code}"), |kind| kind.to_string());
    format!("{call} gave {kind}{}", WARNING.take().map_or_else(String::new, |warning| format!(": {warning}")))
}

/// Defines the logger with these further parameters.
///
/// Rust cannot define a variadic function. But on Linux for x86-64 and AArch64, variadic arguments are passed as named
/// ones are, so this takes every register and the start of the stack, and hands them to `snprintf` in the same places.
macro_rules! logger {
    ($($float:ident)*; $($word:ident)*) => {
        unsafe extern "C" fn log(
            level: c_int,
            subsystems: c_ulong,
            _file: *const c_char,
            _line: c_int,
            format: *const c_char,
            $($float: f64,)*
            $($word: usize,)*
        ) {
            let warns = matches!(level, 2 | 4);
            // A tuner is asked hundreds of times for each communicator, and may have a line for each.
            let is_tuning = subsystems == TUNING;
            let is_wanted = match is_tuning {
                true => tracing::enabled!(target: "TUNING", tracing::Level::INFO),
                false => tracing::enabled!(target: TARGET, tracing::Level::INFO),
            };
            if format.is_null() || !warns && !is_wanted {
                return;
            }
            // SAFETY: the plugin passes a C string.
            let format = unsafe { CStr::from_ptr(format) };
            let wanted = format.to_bytes().iter().filter(|byte| b"%*".contains(byte)).count();
            let mut line = [0u8; 1024];
            let text = if wanted > [$(stringify!($word)),*].len() { format } else {
                // Two empty strings make up for `snprintf` having two named parameters fewer.
                let (format, empty) = ([b"%s%s", format.to_bytes_with_nul()].concat(), c"".as_ptr());
                let (to, room) = (line.as_mut_ptr().cast(), line.len() - 1);
                // SAFETY: the format asks for no more than is passed on, and `line` has that room.
                unsafe { libc::snprintf(to, room, format.as_ptr().cast(), empty, empty, $($float,)* $($word),*) };
                CStr::from_bytes_until_nul(&line).unwrap_or_default()
            };
            let text = text.to_string_lossy();
            match level {
                _ if warns => {
                    tracing::warn!(target: TARGET, "{}", text.trim_end());
                    _ = WARNING.try_with(|last| last.replace(Some(text.trim_end().into())));
                }
                5 if is_tuning => tracing::trace!(target: "TUNING", "{}", text.trim_end()),
                _ if is_tuning => tracing::info!(target: "TUNING", "{}", text.trim_end()),
                5 => tracing::trace!(target: TARGET, "{}", text.trim_end()),
                _ => tracing::info!(target: TARGET, "{}", text.trim_end()),
            }
        }
    };
}

/// `NCCL_TUNING`.
const TUNING: c_ulong = 0x40;
const TARGET: &str = "farside::transport::plugin";
// On POWER, variadic floats travel as words too, and named ones would take their places.
#[cfg(target_arch = "powerpc64")]
logger!(; w0 w1 w2 w3 w4 w5 w6 w7 w8 w9 w10 w11 w12 w13 w14 w15 w16 w17 w18 w19);
#[cfg(not(target_arch = "powerpc64"))]
logger!(f0 f1 f2 f3 f4 f5 f6 f7; w0 w1 w2 w3 w4 w5 w6 w7 w8 w9 w10 w11 w12 w13 w14 w15 w16 w17 w18 w19);

/// The `ncclDebugLogger_t` to give a plugin. Its lines become `tracing` events.
pub fn logger() -> usize {
    log as *const () as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_logger_formats_arguments_from_registers_and_the_stack() {
        type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);
        let format = c"%s %d %.1f %ld %d %d %zx %s %.2f\n".as_ptr();
        // SAFETY: this is how plugins call it.
        unsafe {
            let log = std::mem::transmute::<usize, Logger>(logger());
            log(2, 0, format, 1, format, c"a".as_ptr(), -1, 2.5, 1i64 << 40, 4, 5, 255usize, c"z".as_ptr(), 0.25);
        }
        assert_eq!(explain("init", 2), "init gave system error: a -1 2.5 1099511627776 4 5 ff z 0.25");
        assert_eq!(explain("test", 9), "test gave error 9");
    }
}
