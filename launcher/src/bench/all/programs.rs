//! Finds the peers and compilers that are installed, and builds the benchmark's programs with them.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use farside::gpu::{Info, Vendor};
use farside::{Error, Result, settings};

use super::results::{Memory, Transport};
use super::runner::last_words;
use crate::bench::nccl::Library;
use crate::tree;

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../programs/", $name)))),*] };
}
const SOURCES: [(&str, &str); 7] =
    sources!["harness.h", "shmem.c", "nccl.c", "kernels.cu", "floor.h", "floor.c", "floor_tcp.c"];
const HIP_ON_CUDA: &str = include_str!("../../../../examples/kernels/cuda/hip/hip_runtime.h");

/// Open MPI's fastest settings on one node. It crashes at exit with its memory patcher.
pub fn open_mpi_settings(transport: Transport) -> Vec<(&'static str, &'static str)> {
    let (pml, btl, ucx) = match transport {
        Transport::Mapped => ("ob1", "self,vader", "posix,sysv,self"),
        Transport::Tcp => ("ob1", "self,tcp", "tcp,self"),
        Transport::Verbs | Transport::Plugin => ("ucx", "self", "ib,self"),
    };
    let mut all = vec![("OMPI_MCA_pml", pml), ("OMPI_MCA_btl", btl), ("UCX_TLS", ucx), ("OMPI_MCA_memory", "^patcher")];
    all.extend([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    all.extend([("OMPI_MCA_oob_tcp_if_include", "lo"), ("OMPI_MCA_btl_tcp_if_include", "lo")]);
    all.extend([("UCX_TCP_TX_SEG_SIZE", "256k"), ("UCX_TCP_RX_SEG_SIZE", "256k")]);
    all.push(("OMPI_MCA_btl_vader_single_copy_mechanism", "none"));
    all.extend((pml == "ob1").then_some(("UCX_NET_DEVICES", "lo")));
    all
}

/// The peers, each named or found, or why there is none.
pub struct Peers {
    /// The library.
    pub nccl: Result<PathBuf, String>,
    /// The folder of `include/` and `lib/`.
    pub nvshmem: Result<PathBuf, String>,
    /// The folder of `ompi_info`.
    pub open_mpi: Result<PathBuf, String>,
}

#[derive(clap::Args)]
#[group(id = "peers")]
pub struct Arguments {
    /// The libnccl.so.2 or librccl.so.1 to compare with [default: the first that is found]
    #[arg(long, value_name = "LIB")]
    nccl: Option<PathBuf>,
    /// The folder of NVSHMEM's include/ and lib/ [default: the first that is found]
    #[arg(long, value_name = "DIR")]
    nvshmem: Option<PathBuf>,
    /// The folder of Open MPI's bin/ [default: the one on PATH]
    #[arg(long, value_name = "DIR")]
    open_mpi: Option<PathBuf>,
    /// Look for no peer that is not named
    #[arg(long)]
    alone: bool,
    /// The nvcc or hipcc to build kernels with [default: the toolkit's, else the one on PATH]
    #[arg(long, value_name = "PROGRAM")]
    pub compiler: Option<PathBuf>,
}

fn paths(variable: &str) -> Vec<PathBuf> {
    std::env::split_paths(&std::env::var_os(variable).unwrap_or_default()).collect()
}

fn toolkit(vendor: Vendor) -> Result<PathBuf> {
    Ok(match vendor {
        Vendor::Nvidia => settings::CUDA_HOME.given()?.unwrap_or("/usr/local/cuda".into()).into(),
        _ => settings::ROCM_PATH.given()?.unwrap_or("/opt/rocm".into()).into(),
    })
}

impl Arguments {
    /// Fails if a peer that is named is not there.
    pub fn find(&self, vendor: Option<Vendor>) -> Result<Peers> {
        let choose = |named: &Option<PathBuf>, option: &str, mark: &str, places: Vec<PathBuf>| {
            let with_mark = |path: &Path| if mark.is_empty() { path.to_owned() } else { path.join(mark) };
            let there = |path: &PathBuf| path.canonicalize().ok().filter(|path| with_mark(path).is_file());
            let missing = |path| Error::Usage(format!("there is no file {}: mend {option}", with_mark(path).display()));
            match named {
                Some(path) => there(path).map(Ok).ok_or_else(|| missing(path)),
                None if self.alone => Ok(Err("--alone leaves it out".into())),
                None => {
                    Ok(places.iter().find_map(there).ok_or(format!("none was found: install it, or give {option}")))
                }
            }
        };
        let (mut libraries, mut nvshmems) = (Vec::new(), Vec::new());
        if let Some(vendor) = vendor.filter(|_| !self.alone) {
            let listed = Command::new("python3").args(["-c", "import sys; print(*sys.path, sep='\\n')"]).output();
            let listed = String::from_utf8_lossy(&listed.map(|output| output.stdout).unwrap_or_default()).into_owned();
            let wheels =
                |name| listed.lines().filter(|line| !line.is_empty()).map(move |line| Path::new(line).join(name));
            let (toolkit, system) = (toolkit(vendor)?, format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH));
            let folders =
                paths("LD_LIBRARY_PATH").into_iter().chain(wheels("nvidia/nccl/lib")).chain(wheels("torch/lib"));
            let folders =
                folders.chain([toolkit.join("lib64"), toolkit.join("lib"), system.into(), "/usr/lib64".into()]);
            let name = if vendor == Vendor::Nvidia { "libnccl.so.2" } else { "librccl.so.1" };
            libraries.extend(folders.filter(|folder| !folder.join("libfarside.so").exists()).map(|it| it.join(name)));
            nvshmems.extend(wheels("nvidia/nvshmem").chain([
                toolkit,
                "/usr/local/nvshmem".into(),
                "/opt/nvshmem".into(),
            ]));
        }
        let prefixes = paths("PATH").iter().filter_map(|folder| Some(folder.parent()?.to_owned())).collect();
        Ok(Peers {
            nccl: choose(&self.nccl, "--nccl", "", libraries)?,
            nvshmem: choose(&self.nvshmem, "--nvshmem", "include/nvshmem.h", nvshmems)?,
            open_mpi: choose(&self.open_mpi, "--open-mpi", "bin/ompi_info", prefixes)?.map(|root| root.join("bin")),
        })
    }
}

impl Peers {
    /// The names and versions of those on `memory`.
    pub fn versions(&self, memory: Memory) -> Vec<String> {
        let nccl = |path: &PathBuf| Some(format!("{} {}", nccl_name(path), Library::open(path).ok()?.version().ok()?));
        let nvshmem = |root: &PathBuf| {
            let text = fs::read_to_string(root.join("include/non_abi/nvshmem_version.h")).ok()?;
            let number = |part| {
                text.split(&format!("VENDOR_{part}_VERSION"))
                    .nth(1)?
                    .split(|c: char| !c.is_ascii_digit())
                    .find(|word| !word.is_empty())
            };
            Some(format!("NVSHMEM {}.{}.{}", number("MAJOR")?, number("MINOR")?, number("PATCH")?))
        };
        let open_mpi = |folder: &PathBuf| {
            let output = Command::new(folder.join("ompi_info")).arg("--version").output().ok()?;
            Some(String::from_utf8_lossy(&output.stdout).lines().next()?.replace(" v", " "))
        };
        match memory {
            Memory::Gpu => self.nccl.iter().filter_map(nccl).chain(self.nvshmem.iter().filter_map(nvshmem)).collect(),
            Memory::Host => self.open_mpi.iter().filter_map(open_mpi).collect(),
        }
    }
}

pub fn nccl_name(library: &Path) -> &'static str {
    if library.file_name().is_some_and(|name| name.to_string_lossy().contains("rccl")) { "RCCL" } else { "NCCL" }
}

/// One of Open MPI's commands. On Debian, the plain name may be MPICH's.
pub fn open_mpi_tool(folder: &Path, name: &str) -> PathBuf {
    Some(folder.join(format!("{name}.openmpi"))).filter(|path| path.exists()).unwrap_or(folder.join(name))
}

pub fn write_sources(folder: &Path) -> Result<()> {
    let written = fs::create_dir_all(folder.join("cuda/hip"))
        .and_then(|()| fs::write(folder.join("cuda/hip/hip_runtime.h"), HIP_ON_CUDA))
        .and_then(|()| SOURCES.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text)));
    written.map_err(Error::cannot("write the benchmark's sources"))
}

/// A program that is being compiled.
pub struct Build {
    program: PathBuf,
    /// Or why there is no program.
    compiler: Result<Child, String>,
}

impl Build {
    pub fn start(folder: &Path, name: &str, compiler: &Path, flags: &[impl AsRef<std::ffi::OsStr>]) -> Self {
        let (program, mut command) = (folder.join(name), Command::new(compiler));
        let started = File::create(program.with_extension("log"))
            .and_then(|log| command.args(flags).arg("-o").arg(&program).stdout(log.try_clone()?).stderr(log).spawn());
        Self { program, compiler: started.map_err(|cause| format!("cannot start {}: {cause}", compiler.display())) }
    }

    /// Builds `kernels.cu` against farside, or against the NVSHMEM in `peer`.
    pub fn kernels(folder: &Path, compiler: Option<&Path>, gpu: &Info, peer: Option<&Path>) -> Result<Self> {
        let (nvidia, root) = (gpu.vendor == Vendor::Nvidia, peer.map_or_else(tree::root, |root| Ok(root.into()))?);
        let name = if nvidia { "nvcc" } else { "hipcc" };
        let usual =
            Some(toolkit(gpu.vendor)?.join("bin").join(name)).filter(|path| path.exists()).unwrap_or(name.into());
        let mut flags = Vec::from(["-O3", "-DNDEBUG", "-std=c++17", "-I"].map(OsString::from));
        flags.extend([root.join("include").into(), "-L".into(), root.join("lib").into()]);
        flags.extend(match nvidia {
            true => [format!("-arch={}", gpu.arch).into(), "-I".into(), folder.join("cuda").into()],
            false => [format!("--offload-arch={}", gpu.arch).into(), "-x".into(), "hip".into()],
        });
        flags.push(folder.join("kernels.cu").into());
        let run_path = format!("-Xlinker=-rpath,{}/lib", root.display());
        let libraries: &[&str] = match peer {
            None => &["-lrocshmem", "-ldl"],
            // Its Python package has no link without the version.
            _ => &["-DAGAINST_NVSHMEM", "-rdc=true", "-lnvshmem_device", "-Xlinker=-l:libnvshmem_host.so.3", &run_path],
        };
        flags.extend(libraries.iter().map(OsString::from));
        Ok(Self::start(folder, peer.map_or("farside", |_| "nvshmem"), compiler.unwrap_or(&usual), &flags))
    }

    /// Waits for the program.
    pub fn finish(&mut self) -> Result<PathBuf, String> {
        let built = self.compiler.as_mut().map_err(|why| why.clone())?.wait().is_ok_and(|status| status.success());
        let why = || format!("it does not compile: {}", last_words(&self.program.with_extension("log")));
        if built { Ok(self.program.clone()) } else { Err(why()) }
    }
}
