//! Every environment variable: its names, default, meaning and syntax.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::LazyLock;
use std::time::Duration;

use crate::{Error, Result};

/// What the reference page and `farside info` say of a variable.
pub struct Entry {
    /// The variable's names. The first one that is set wins.
    pub names: &'static [&'static str],
    /// The value when none is set; empty if there is none.
    pub default: &'static str,
    /// What it does.
    pub meaning: &'static str,
    check: fn(&str) -> Result<(), String>,
}

impl Entry {
    /// The name under which the variable is set, in the environment or else in one of NCCL's
    /// configuration files, and its text. Blank counts as unset.
    pub fn given(&self) -> Option<(&'static str, String)> {
        self.find(from_environment).or_else(|| FILES.iter().find_map(|file| self.find(|name| from_file(file, name))))
    }

    fn find(&self, source: impl Fn(&str) -> Option<String>) -> Option<(&'static str, String)> {
        self.names.iter().find_map(|&name| Some((name, source(name).filter(|text| !text.is_empty())?)))
    }

    /// Fails if the variable is set to something that does not parse.
    pub fn check(&self) -> Result<()> {
        self.parse_given(self.check).map(drop)
    }

    fn parse_given<T>(&self, parse: fn(&str) -> Result<T, String>) -> Result<Option<T>> {
        let parse = |(name, text): (&str, String)| {
            parse(&text).map_err(|wanted| Error::Usage(format!("{name} is {text:?}: set it to {wanted}")))
        };
        self.given().map(parse).transpose()
    }
}

/// The texts of the user's configuration files and then the machine's, read once.
static FILES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let paths = match CONF_FILE.entry.find(from_environment) {
        Some((_, path)) => vec![path],
        None => ["nccl", "rccl"]
            .iter()
            .flat_map(|name| Some(format!("{}/.{name}.conf", from_environment("HOME")?)))
            .collect(),
    };
    let paths = paths.into_iter().chain(["/etc/nccl.conf", "/etc/rccl.conf"].map(String::from));
    paths.flat_map(std::fs::read).map(|bytes| encoding_rs::UTF_8.decode(&bytes).0.into_owned()).collect()
});

fn from_environment(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned())
}

/// The value on the first line that reads `name=value`, as a shell script might also put it.
fn from_file(file: &str, name: &str) -> Option<String> {
    file.split(['\r', '\n']).find_map(|line| {
        let (key, value) = line.split(" #").next()?.split("\t#").next()?.split_once('=')?;
        let key = key.trim().trim_start_matches("export ").trim();
        (key == name).then(|| value.trim().trim_matches(['"', '\'']).to_owned())
    })
}

/// A variable whose value is a `T`.
pub struct Setting<T> {
    /// Its description.
    pub entry: Entry,
    parse: fn(&str) -> Result<T, String>,
}

impl<T> Setting<T> {
    /// The value that the user set, if any.
    pub fn given(&self) -> Result<Option<T>> {
        self.entry.parse_given(self.parse)
    }

    /// The value that the user set, else the default. Fails if there is neither.
    pub fn get(&self) -> Result<T> {
        let default = || (self.parse)(self.entry.default).ok();
        self.given()?.or_else(default).ok_or_else(|| Error::Usage(format!("{} is not set", self.entry.names[0])))
    }
}

macro_rules! settings {
    ($($id:ident: $type:ty = $parse:expr, $names:expr, $default:literal, $meaning:literal;)*) => {
        $(
            #[doc = $meaning]
            pub static $id: Setting<$type> = Setting {
                entry: Entry { names: &$names, default: $default, meaning: $meaning, check: |text| $parse(text).map(drop) },
                parse: $parse,
            };
        )*
        /// Every variable, in the order of the reference page.
        pub static ALL: &[&Entry] = &[$(&$id.entry),*];
    };
}

settings! {
    HEAP_SIZE: usize = bytes, ["FARSIDE_HEAP_SIZE", "ROCSHMEM_HEAP_SIZE", "SHMEM_SYMMETRIC_SIZE", "SMA_SYMMETRIC_SIZE"], "1G",
        "Size of each PE's symmetric heap.";

    HEAP_MEMORY: &'static str = memory, ["FARSIDE_HEAP_MEMORY"], "device",
        "`host` puts a GPU's symmetric heap in pinned host memory, which is slow but which the CPU can touch too.";

    MAX_TEAMS: usize = count, ["ROCSHMEM_MAX_NUM_TEAMS"], "40",
        "Most teams that a PE is in, besides the predefined ones; up to 4096. Each takes 193 KiB beside a GPU's heap.";

    MAX_CONTEXTS: usize = count, ["ROCSHMEM_MAX_NUM_CONTEXTS"], "1024",
        "Most contexts that a PE's kernels hold at once. They take no memory.";

    LIBRARY: String = text, ["FARSIDE_LIBRARY"], "",
        "The `libfarside.so` that a program linked with `librocshmem.a` opens. `farside run` sets it to its own.";

    GPU: &'static str = gpu, ["FARSIDE_GPU"], "auto",
        "Which GPUs to use: `auto`, `cuda`, `hip`, or `none` for host memory.";

    CACHE_DIR: String = text, ["FARSIDE_CACHE_DIR"], "",
        "Where compiled kernels are kept; by default `farside` in `$XDG_CACHE_HOME` or `~/.cache`.";

    CUDA_HOME: String = text, ["CUDA_HOME", "CUDA_PATH"], "",
        "A CUDA toolkit in which to look for NVRTC.";

    ROCM_PATH: String = text, ["ROCM_PATH", "HIP_PATH"], "",
        "A ROCm installation in which to look for HIP and hipRTC.";

    TOPO_FILE: String = text, ["NCCL_TOPO_FILE"], "",
        "The machine's PCI buses and GPU links in NCCL's XML, as clouds supply it. It overrides what the system shows.";

    MSCCL_ALGO_DIR: String = text, ["MSCCL_ALGO_DIR"], "",
        "A folder of MSCCL algorithms (`*.xml`), which NCCL and RCCL calls run where one suits.";

    HOST_ID: String = text, ["FARSIDE_HOST_ID", "NCCL_HOSTID"], "",
        "Ranks with different values count as different nodes.";

    TRANSPORT: Transport = transport, ["FARSIDE_TRANSPORT"], "auto",
        "`auto`, or `tcp`, `verbs` or `plugin` to use that network alone, even within a node.";

    SOCKET_THREADS: Option<u32> = number, ["FARSIDE_SOCKET_THREADS", "NCCL_SOCKET_NTHREADS"], "",
        "Threads, up to 16, that carry a GPU's large transfers over TCP. By default 1 for a rank with 4 cores, and up to 4 with more.";

    NET: String = text, ["NCCL_NET"], "",
        "The one network to use between nodes: `Socket`, `IB`, or the name that a plugin gives itself.";

    NET_PLUGIN: String = text, ["FARSIDE_NET_PLUGIN", "NCCL_NET_PLUGIN"], "",
        "Net plugins to try, with commas: a file, or the `NAME` in `librccl-net-NAME.so` or `libnccl-net-NAME.so`. `none` loads none.";

    IB_DISABLE: bool = switch, ["NCCL_IB_DISABLE"], "0", "1 leaves InfiniBand and RoCE devices unused.";

    IB_HCA: String = text, ["NCCL_IB_HCA", "ROCSHMEM_USE_IB_HCA", "ROCSHMEM_HCA_LIST"], "",
        "RDMA devices to use, written as for `NCCL_SOCKET_IFNAME`, each perhaps with `:port`.";

    IB_GID_INDEX: Option<u32> = number, ["NCCL_IB_GID_INDEX"], "",
        "The entry of a RoCE port's GID table to use; by default a routed one.";

    IB_ROCE_VERSION: Option<u32> = number, ["NCCL_IB_ROCE_VERSION_NUM"], "2", "The version of RoCE whose GIDs are preferred.";

    IB_FAMILY: Family = family, ["NCCL_IB_ADDR_FAMILY"], "AF_INET", "`AF_INET` or `AF_INET6`: the GIDs that are preferred.";

    IB_TC: Option<u32> = number, ["NCCL_IB_TC"], "0", "The traffic class of RDMA packets.";

    IB_SL: Option<u32> = number, ["NCCL_IB_SL"], "0", "The service level of RDMA packets.";

    IB_PKEY: Option<u32> = number, ["NCCL_IB_PKEY"], "0", "The index of the InfiniBand partition key.";

    IB_TIMEOUT: Option<u32> = number, ["NCCL_IB_TIMEOUT"], "20",
        "A NIC sends a packet again after 4.096 µs times 2 to this power, up to 31; with 0, never.";

    IB_RETRIES: Option<u32> = number, ["NCCL_IB_RETRY_CNT"], "7", "How often it does so before the transfer fails, up to 7.";

    IB_ATOMICS: bool = switch, ["FARSIDE_IB_ATOMICS"], "",
        "1 lets a NIC apply atomics to host memory, which is right only if they are atomic against the CPU's; by default, if it says so.";

    GDR_LEVEL: Option<Distance> = level, ["NCCL_NET_GDR_LEVEL"], "PXB",
        "How far from a NIC a GPU's memory is still reached directly: `LOC` (never), `PIX` or `PXB` (under one PCI switch), `PHB` (one NUMA node) or `SYS`.";

    P2P_DISABLE: bool = switch, ["NCCL_P2P_DISABLE"], "0",
        "1 keeps GPUs out of each other's memory, so that data goes through the host's.";

    SHM_DISABLE: bool = switch, ["NCCL_SHM_DISABLE"], "0",
        "1 makes host ranks, and GPU ranks with `NCCL_P2P_DISABLE`, use the network path within a node.";

    SOCKET_IFNAME: String = text,
        ["FARSIDE_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "ROCSHMEM_BOOTSTRAP_SOCKET_IFNAME"], "",
        "Network interfaces to use: prefixes with commas; a leading `^` excludes, a leading `=` asks for exact names.";

    SOCKET_FAMILY: Family = family, ["FARSIDE_SOCKET_FAMILY", "NCCL_SOCKET_FAMILY"], "",
        "`AF_INET` or `AF_INET6`, to use only IPv4 or only IPv6.";

    COMM_ID: SocketAddr = address, ["FARSIDE_COMM_ID", "NCCL_COMM_ID"], "",
        "`host:port` at which rank 0 runs the rendezvous, so that no unique id needs handing round, by the program or its launcher.";

    TOKEN: String = text, ["FARSIDE_TOKEN"], "",
        "The job's secret when the rendezvous has a fixed address. Without it, whoever reaches that port can join.";

    HEARTBEAT: Duration = duration, ["FARSIDE_HEARTBEAT_TIMEOUT"], "30s",
        "How long a host may be silent before its ranks count as lost; at least 6 s.";

    STALL_TIMEOUT: Duration = duration, ["FARSIDE_STALL_TIMEOUT"], "60s",
        "How long a wait may last before a report says who is missing; 0 for no reports. The wait goes on.";

    RANK: usize = count, ["FARSIDE_RANK"], "", "Set by `farside run`: this process's rank.";

    SIZE: usize = count, ["FARSIDE_SIZE"], "", "Set by `farside run`: the number of ranks.";

    LOCAL_RANK: usize = count, ["FARSIDE_LOCAL_RANK"], "", "Set by `farside run`: this process's number on its machine.";

    ID: String = text, ["FARSIDE_ID"], "", "Set by `farside run`: the job's unique id, which holds its secret.";

    TIMEOUT: Duration = duration, ["FARSIDE_BOOTSTRAP_TIMEOUT", "ROCSHMEM_BOOTSTRAP_TIMEOUT"], "10min",
        "How long start-up waits for the other ranks.";

    MAX_BLOCKS: usize = count, ["FARSIDE_MAX_BLOCKS"], "",
        "Most thread blocks that one collective uses.";

    PLAN: String = text, ["FARSIDE_PLAN"], "",
        "Overrides the cost table with any of `one-hop`, `two-hop`, `window`, `packets`, `slots`, `chunk=SIZE` and `depth=N`, between commas. Results keep their bits.";

    TUNING: String = text, ["FARSIDE_TUNING"], "",
        "The tuning table to use, or `none`; by default the one that `farside tune` left in the cache folder.";

    TUNER_PLUGIN: String = text, ["NCCL_TUNER_PLUGIN"], "",
        "The tuner plugin: a library, the NAME in `libnccl-tuner-NAME.so`, or `none`. By default `libnccl-tuner.so`, if there is one.";

    ALGO: String = text, ["NCCL_ALGO"], "",
        "In NCCL's syntax: `Ring` asks for two hops and `CollnetDirect` for one; `Tree` fits every plan. Results keep their bits.";

    PROTO: String = text, ["NCCL_PROTO"], "",
        "In NCCL's syntax: `LL` and `LL128` ask for packets, and `Simple` for slots. Results keep their bits.";

    MAX_CTAS: String = text, ["NCCL_MAX_CTAS"], "",
        "Most thread blocks that a collective of an NCCL communicator uses, whatever its config says.";

    COMM_BLOCKING: String = text, ["NCCL_COMM_BLOCKING"], "",
        "0 makes every NCCL communicator non-blocking and 1 blocking, whatever its config says.";

    CONF_FILE: String = text, ["NCCL_CONF_FILE"], "",
        "A file of `NAME=value` lines for variables that the environment lacks; by default `~/.nccl.conf`.";

    SHMEM_VERSION: String = text, ["SHMEM_VERSION", "SMA_VERSION"], "",
        "With any value, an OpenSHMEM program prints the library's version when it starts.";

    SHMEM_INFO: String = text, ["SHMEM_INFO", "SMA_INFO"], "",
        "With any value, an OpenSHMEM program prints its variables when it starts.";

    SHMEM_DEBUG: String = text, ["SHMEM_DEBUG", "SMA_DEBUG"], "",
        "With any value, the same as `FARSIDE_DEBUG=INFO`.";

    SHMEM_CC: String = text, ["SHMEM_CC", "OSHMEM_CC"], "cc", "The compiler that `oshcc` runs.";

    SHMEM_CXX: String = text, ["SHMEM_CXX", "OSHMEM_CXX"], "c++", "The compiler that `oshc++` runs.";

    TRACE: String = text, ["FARSIDE_TRACE"], "",
        "A file for a timeline of all ranks, which Perfetto opens. `%h` stands for the host and `%p` for the process id.";

    TRACE_SIZE: usize = bytes, ["FARSIDE_TRACE_SIZE"], "1G", "The size of that file at which the trace ends.";

    PROFILER_PLUGIN: String = text, ["NCCL_PROFILER_PLUGIN"], "",
        "The profiler plugin: a library, the NAME in `libnccl-profiler-NAME.so`, or `none`. By default `libnccl-profiler.so`, if there is one.";

    ROCTX: bool = switch, ["FARSIDE_ROCTX", "RCCL_LOG_ROCTX"], "",
        "1 shows calls as ROCTX ranges and 0 does not. By default they are shown under a ROCm profiler.";

    ROCM_PROFILER: String = text, ["ROCP_TOOL_LIBRARIES", "ROCTRACER_DOMAIN"], "", "Set by ROCm's profilers.";

    NVTX_TOOL: String = text, ["NVTX_INJECTION64_PATH"], "",
        "Set by NVIDIA's profilers: the library to which calls are shown as NVTX ranges.";

    DEBUG: String = text, ["FARSIDE_DEBUG", "NCCL_DEBUG"], "",
        "How much the C libraries log: `VERSION`, `WARN`, `INFO` or `TRACE`.";

    DEBUG_SUBSYS: String = text, ["NCCL_DEBUG_SUBSYS"], "INIT,BOOTSTRAP,ENV",
        "What is logged from `INFO` on: names with commas, such as `COLL` or `ALL`. A leading `^` excludes them.";

    DEBUG_FILE: String = text, ["NCCL_DEBUG_FILE"], "",
        "Where the log goes instead of standard output. `%h` stands for the host and `%p` for the process id.";
}

/// Any text.
pub fn text(text: &str) -> Result<String, String> {
    Ok(text.to_owned())
}

/// A kind of memory.
fn memory(text: &str) -> Result<&'static str, String> {
    ["device", "host"].into_iter().find(|name| name.eq_ignore_ascii_case(text)).ok_or_else(|| "device or host".into())
}

/// A kind of GPU.
fn gpu(text: &str) -> Result<&'static str, String> {
    let known = ["auto", "cuda", "hip", "none"].into_iter().find(|name| name.eq_ignore_ascii_case(text));
    known.ok_or_else(|| "auto, cuda, hip or none".to_owned())
}

/// On or off.
pub fn switch(text: &str) -> Result<bool, String> {
    match &*text.to_lowercase() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        number => number.parse().map(|number: u64| number != 0).map_err(|_| "0 or 1".to_owned()),
    }
}

/// A whole number.
pub fn count(text: &str) -> Result<usize, String> {
    text.parse().map_err(|_| "a whole number".to_owned())
}

/// A number in decimal or hexadecimal, where -1 leaves the choice to the library.
fn number(text: &str) -> Result<Option<u32>, String> {
    let number =
        text.to_lowercase().strip_prefix("0x").map_or_else(|| text.parse(), |digits| i32::from_str_radix(digits, 16));
    number.map(|number| number.try_into().ok()).map_err(|_| "a whole number".to_owned())
}

/// The most that two PCI devices share, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// A PCI switch.
    Switch,
    /// A host bridge or a NUMA node.
    Processor,
    /// Only the machine.
    Machine,
}

fn level(text: &str) -> Result<Option<Distance>, String> {
    match &*text.to_lowercase() {
        "loc" | "nvl" | "nvb" | "c2c" | "0" => Ok(None),
        "pix" | "pxb" | "p2c" | "pxn" | "1" | "2" => Ok(Some(Distance::Switch)),
        "phb" | "3" => Ok(Some(Distance::Processor)),
        other if other == "sys" || count(other).is_ok() => Ok(Some(Distance::Machine)),
        _ => Err("LOC, PIX, PXB, PHB or SYS".to_owned()),
    }
}

/// How ranks reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Transport {
    /// Mapped memory where possible, else the network.
    Auto,
    /// TCP for every peer.
    Tcp,
    /// Verbs for every peer.
    Verbs,
    /// A net plugin for every peer.
    Plugin,
}

fn transport(text: &str) -> Result<Transport, String> {
    match &*text.to_lowercase() {
        "auto" => Ok(Transport::Auto),
        "tcp" => Ok(Transport::Tcp),
        "verbs" => Ok(Transport::Verbs),
        "plugin" => Ok(Transport::Plugin),
        _ => Err("auto, tcp, verbs or plugin".to_owned()),
    }
}

/// A version of the internet protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

fn family(text: &str) -> Result<Family, String> {
    match &*text.to_lowercase() {
        "af_inet" | "ipv4" => Ok(Family::V4),
        "af_inet6" | "ipv6" => Ok(Family::V6),
        _ => Err("AF_INET or AF_INET6".to_owned()),
    }
}

/// A host and a port, such as `node7:29400` or `[fd00::7]:29400`. IPv4 is preferred.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    let wanted = "a known host and a port, such as node7:29400 or [fd00::7]:29400";
    found.filter(|address| address.port() != 0).ok_or_else(|| wanted.to_owned())
}

/// Splits `1.5 GiB` into 1.5 and `gib`.
pub fn quantity(text: &str) -> Option<(f64, String)> {
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let number = number.trim().parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)?;
    Some((number, unit.to_lowercase()))
}

/// A size such as `4096`, `1G`, `1gb`, `1 GiB` or `0.5g`, in powers of 1024, rounded up.
pub fn bytes(text: &str) -> Result<usize, String> {
    let size = quantity(text).and_then(|(number, unit)| {
        // OpenSHMEM ignores whatever follows the multiplier's letter.
        let power = if matches!(&*unit, "" | "b" | "bytes") { 0 } else { "kmgt".find(unit.chars().next()?)? + 1 };
        Some((number * 1024f64.powi(power as i32)).ceil()).filter(|&size| size < isize::MAX as f64)
    });
    size.map(|size| size as usize).ok_or_else(|| "a size such as 1073741824, 512M or 1.5 GiB".to_owned())
}

/// A time such as `30` (seconds), `500ms`, `1.5 s` or `10min`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let time = quantity(text).and_then(|(number, unit)| {
        let seconds = match &*unit {
            "ms" => 1e-3,
            "" | "s" | "sec" | "seconds" => 1.0,
            "m" | "min" | "minutes" => 60.0,
            "h" | "hours" => 3600.0,
            _ => return None,
        };
        Duration::try_from_secs_f64(number * seconds).ok().filter(|time| time.as_secs() <= u32::MAX.into())
    });
    time.ok_or_else(|| "a time such as 30 (seconds), 500ms or 10min".to_owned())
}

/// A size as people write it: `512 B`, `64 MiB`, `1.5 GiB`.
pub fn show_bytes(bytes: usize) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let number = (bytes as f64 / 1024f64.powi(power as i32) * 10.0).round() / 10.0;
    format!("{number} {}", ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_write_them() {
        for text in ["1073741824", "1G", "1gb", "1 GiB", "1024m", "1.0g"] {
            assert_eq!(bytes(text), Ok(1 << 30), "{text}");
        }
        assert_eq!(["3.1M", ".5m", "20kk"].map(bytes), [Ok(3_250_586), Ok(1 << 19), Ok(20 << 10)]);
        for text in ["", "big", "-1G", "1,5G", "1X", "1e30", "nan", "1 G 2"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn configuration_files_read_as_people_write_them() {
        let file = "A=1\r\n# B=2\n export  B = \"x y\" # why\nC==eth0\t# where\rA=3\nno value\n";
        let values = ["A", "B", "C", "D"].map(|name| from_file(file, name));
        assert_eq!(values.each_ref().map(Option::as_deref), [Some("1"), Some("x y"), Some("=eth0"), None]);
    }

    #[test]
    fn a_damaged_configuration_file_gives_a_part_of_one_line_or_nothing() {
        let samples = ["\u{feff}A=1\r\n# A=2\n", " export  A = \"x y\" # why\nC==eth0\t# where\r"].map(str::as_bytes);
        let read = |bytes: Vec<u8>| {
            let file = String::from_utf8_lossy(&bytes);
            from_file(&file, "A").inspect(|value| assert!(file.contains(value) && !value.contains(['\r', '\n'])))
        };
        assert!((5000..19_000).contains(&crate::mutate::mutations(&samples, 20_000).flat_map(read).count()));
    }

    #[test]
    fn every_default_parses() {
        for entry in ALL.iter().filter(|entry| !entry.default.is_empty()) {
            assert_eq!((entry.check)(entry.default), Ok(()), "{}", entry.names[0]);
        }
    }
}
