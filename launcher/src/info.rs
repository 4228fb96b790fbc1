//! `farside info`: what this node offers, why anything is missing, and what is set.

use std::path::Path;

use farside::bootstrap::Job;
use farside::bootstrap::preferred_address;
use farside::collective::msccl::Program;
use farside::collective::tuning::TUNER;
use farside::collective::tuning::table::Table;
use farside::events::profiler::PROFILER;
use farside::gpu::{self, Runtime};
use farside::settings::{self, Entry};
use farside::transport::Offers;
use farside::world::Place;
use farside::{Error, Result};

use crate::run::{cores, mps};
use crate::{say, topology, tree};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print only the reference page of the settings, in Markdown
    #[arg(long)]
    markdown: bool,
}

/// Fails, after saying all it can, if a setting does not parse or a GPU cannot be used.
pub fn main(arguments: Arguments) -> Result<u8> {
    if arguments.markdown {
        return reference().map(|()| 0);
    }
    let mut facts = Facts::default();
    facts.add("version", Ok(env!("CARGO_PKG_VERSION").into()));
    facts.add("tree", tree::root().map(|root| root.display().to_string()));
    for name in ["libfarside.so", "libnccl.so.2", "librccl.so.1"] {
        facts.add(name, Ok(tree::library(name).map_or_else(|why| why.to_string(), |path| path.display().to_string())));
    }
    let cores = cores::allowed();
    facts.add("cores", Ok(format!("{}, with {} hardware threads", cores.len(), cores.concat().len())));
    let absent = |why| format!("none, so jobs under Open MPI or `srun --mpi=pmix` need FARSIDE_COMM_ID: {why}");
    facts.add("PMIx", Ok(Job::why_no_pmix().map_or_else(|| "libpmix.so.2 loads".into(), absent)));
    match gpu::runtime() {
        Ok(Some(runtime)) => gpus(runtime, &mut facts),
        Ok(None) => facts.add("GPUs", Ok(format!("none, so ranks use host memory: {}", gpu::why_absent()))),
        Err(error) => facts.add("GPUs", Err(error)),
    }
    networks(&mut facts);
    plans(&mut facts);
    for (subject, kind) in [("tuner", &TUNER), ("profiler", &PROFILER)] {
        facts.add(subject, kind.describe().map(|found| found.unwrap_or_else(|| "no plugin".into())));
    }
    if let Some((variable, file)) = settings::TOPO_FILE.entry.given().filter(|(_, file)| !Path::new(file).exists()) {
        facts.add("topology", Ok(format!("the system's: {variable} is {file:?}, which does not exist")));
    }
    match topology::draw(gpu::runtime().ok().flatten()) {
        Ok(drawing) => facts.text += &format!("\n{drawing}"),
        Err(error) => facts.add("topology", Err(error)),
    }
    facts.text.push_str("\nSettings\n");
    settings::ALL.iter().for_each(|entry| facts.setting(entry));
    say(format_args!("{}", facts.text.trim_end()))?;
    facts.error.map_or(Ok(0), Err)
}

#[derive(Default)]
struct Facts {
    text: String,
    error: Option<Error>,
}

impl Facts {
    fn add(&mut self, subject: &str, fact: Result<String>) {
        let fact = fact.unwrap_or_else(|error| {
            let text = format!("ERROR: {error}");
            self.error.get_or_insert(error);
            text
        });
        self.text += &format!("{subject:<14} {fact}\n");
    }

    fn setting(&mut self, entry: &Entry) {
        let value = entry.check().map(|()| match (entry.given(), entry.default) {
            // People paste this output into bug reports.
            (Some(("FARSIDE_ID" | "FARSIDE_TOKEN", _)), _) => "is set (not shown: it holds the job's secret)".into(),
            (Some((name, text)), _) => format!("= {text} (set by {name})"),
            (None, "") => "is not set".into(),
            (None, default) => format!("= {default} (default)"),
        });
        self.add(&format!("  {}", entry.names.join(", ")), value);
        self.text += &format!("      {}\n", entry.meaning);
    }
}

fn networks(facts: &mut Facts) {
    let offers = settings::TRANSPORT.get().and_then(|transport| Offers::find(transport, &Place::Host));
    for (route, found) in offers.iter().flat_map(Offers::list) {
        facts.add(route.name(), Ok(found.unwrap_or_else(|why| format!("none: {why}"))));
    }
    facts.add("TCP address", listening_address());
    let first = offers.and_then(|offers| offers.first());
    facts.add("other nodes", first.map(|route| format!("by {}, the first of these that is there", route.name())));
}

/// Start-up needs it whatever the network.
fn listening_address() -> Result<String> {
    match (settings::SOCKET_IFNAME.entry.given(), preferred_address()) {
        (Some((variable, _)), address) => Ok(format!("{}, which {variable} chooses", address?)),
        (None, Ok(address)) => {
            Ok(format!("{address} for a unique id; a rank takes the one that leads to its rendezvous"))
        }
        (None, Err(why)) => Ok(format!("none: {why}")),
    }
}

/// The files that steer collectives. A broken one fails every communicator.
fn plans(facts: &mut Facts) {
    let gpu = gpu::runtime().ok().flatten().and_then(|runtime| runtime.infos().next());
    let table = Table::load(gpu).map(|found| match found {
        Some((table, path)) => format!("{} (rows: {})", path.display(), table.0.len()),
        None => "none, so the built-in choice holds: see `farside tune`".into(),
    });
    facts.add("tuning table", table);
    if let Some((_, folder)) = settings::MSCCL_ALGO_DIR.entry.given() {
        facts.add("MSCCL", Program::installed().map(|all| format!("{folder} (algorithms: {})", all.len())));
    }
}

fn gpus(runtime: &Runtime, facts: &mut Facts) {
    facts.add("GPUs", Ok(format!("{}, through {}", runtime.count(), runtime.name())));
    for gpu in runtime.infos() {
        let gpu::Info { name, arch, multiprocessors, .. } = gpu;
        facts.add(&format!("GPU {}", gpu.ordinal), Ok(format!("{name}, {arch}, {multiprocessors} multiprocessors")));
    }
    facts.add("compiler", runtime.compiler().map(|path| path.display().to_string()));
    let cache = |folder: Option<std::path::PathBuf>| match folder {
        Some(folder) => folder.display().to_string(),
        None => "none, so each job compiles its kernels: set FARSIDE_CACHE_DIR".into(),
    };
    facts.add("kernel cache", gpu::compile::cache_folder().map(cache));
    if runtime.infos().any(|gpu| gpu.vendor == gpu::Vendor::Nvidia) {
        let state = match mps::program() {
            None => "nvidia-cuda-mps-control is not on PATH, so ranks that share a GPU take turns",
            Some(_) if mps::running() => "a daemon is running",
            Some(_) => "`farside run` starts a daemon when ranks outnumber GPUs",
        };
        facts.add("MPS", Ok(state.into()));
    }
}

/// Prints `docs/settings.md`.
fn reference() -> Result<()> {
    say(format_args!(
        "# Settings\n\n\
         <!-- Written by `make docs` from the table in src/settings.rs. -->\n\n\
         Settings are environment variables, or lines in NCCL's configuration files (see `NCCL_CONF_FILE`).\n\
         `farside info` shows their present values. Where a setting has several names, the first that is set\n\
         wins. A blank value counts as unset. Sizes are in powers of 1024\n\
         (`4096`, `512M`, `1.5 GiB`), and times are in seconds unless they have a unit (`500ms`, `10min`).\n\n\
         | variable | default | meaning |\n|---|---|---|"
    ))?;
    settings::ALL.iter().try_for_each(|entry| {
        let default = if entry.default.is_empty() { String::new() } else { format!("`{}`", entry.default) };
        say(format_args!("| `{}` | {default} | {} |", entry.names.join("`, `"), entry.meaning.replace('|', "\\|")))
    })
}
