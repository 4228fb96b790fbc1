//! `farside compile`: fills a kernel cache, which needs a compiler but no GPU.

use std::collections::BTreeSet;
use std::path::PathBuf;

use farside::api::on_stream::OnStream;
use farside::gpu::compile::{Compiler, cache_folder};
use farside::gpu::{self, Vendor, cuda, hip};
use farside::{Error, Result, collective};

use crate::{bench, say};

#[derive(clap::Args)]
pub struct Arguments {
    /// The cache to fill in place of this user's, such as a tree's lib/kernels
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
    /// A libnvrtc.so or libhiprtc.so, and its targets as `farside info` names them. By default, those of this node
    #[arg(value_name = "COMPILER=TARGET,...", value_parser = job)]
    jobs: Vec<Job>,
}

#[derive(Clone)]
struct Job {
    compiler: PathBuf,
    targets: BTreeSet<String>,
}

fn job(text: &str) -> Result<Job, String> {
    let form = "give a compiler's path and its targets, such as /usr/local/cuda/lib64/libnvrtc.so.13=sm_90,sm_100";
    let (compiler, targets) = text.rsplit_once('=').ok_or(form)?;
    let compiler = std::path::absolute(compiler.trim()).map_err(|_| form)?;
    let targets = targets.split(',').map(|target| target.trim().to_lowercase()).filter(|target| !target.is_empty());
    let job = Job { compiler, targets: targets.collect() };
    if !job.compiler.is_file() {
        return Err(format!("{} is not a file: {form}", job.compiler.display()));
    }
    let name = job.compiler.file_name().unwrap_or_default().to_string_lossy();
    let known = [("libnvrtc", "sm_"), ("libhiprtc", "gfx")].into_iter().find(|(library, _)| name.starts_with(library));
    let (_, prefix) = known.ok_or_else(|| format!("{name} is neither libnvrtc nor libhiprtc"))?;
    match job.targets.iter().find(|target| !target.starts_with(prefix)) {
        Some(target) => Err(format!("{target} is no target of {name}, whose targets start with {prefix}")),
        None if job.targets.is_empty() => Err(form.into()),
        None => Ok(job),
    }
}

pub fn main(Arguments { into, mut jobs }: Arguments) -> Result<u8> {
    if jobs.is_empty() {
        let Some(runtime) = gpu::runtime()? else {
            let remedy = "To compile for other nodes, name a compiler and its targets: COMPILER=TARGET,...";
            return say(format_args!("No kernels were compiled: this node has no GPU. {remedy}")).map(|()| 0);
        };
        jobs.push(Job {
            compiler: runtime.compiler()?,
            targets: runtime.infos().map(|gpu| gpu.arch.clone()).collect(),
        });
    }
    let homeless = || Error::Usage("this user has no kernel cache: give --into, or set FARSIDE_CACHE_DIR".into());
    let folder = into.or(cache_folder()?).ok_or_else(homeless)?;
    let units =
        [collective::units(false), collective::units(true), vec![OnStream::unit(), farside::memory::Courier::unit()]]
            .concat();
    let sources: BTreeSet<_> = units.iter().map(|unit| &*unit.source).chain([bench::KERNELS]).collect();
    let sources = Vec::from_iter(sources);
    for Job { compiler, targets } in jobs {
        for target in targets {
            let (vendor, options) = match target.starts_with("sm_") {
                true => (Vendor::Nvidia, cuda::options(&target)),
                false => (Vendor::Amd, hip::options(&target)),
            };
            Compiler::new(vendor, compiler.clone(), options).ship(&sources, &folder)?;
            say(format_args!("{} modules for {target} are in {}", sources.len(), folder.display()))?;
        }
    }
    Ok(0)
}
