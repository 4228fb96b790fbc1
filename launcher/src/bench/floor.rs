//! What the GPU allows: a bare kernel that swaps one flag with each rank and touches each byte once.

use std::sync::Arc;

use farside::device::bench::Floor as Job;
use farside::gpu::Gpu;
use farside::memory::{Place, Region};
use farside::world::{Health, Segment, Team};
use farside::{Error, Rank, Result};

use super::gpu::Kernel;
use super::measure::Trial;

const WORD: usize = size_of::<u64>();

pub struct Floor {
    kernel: Kernel,
    words: Segment,
    _team: Team,
}

impl Floor {
    /// Collective.
    pub fn new(team: &Team, gpu: &Arc<Gpu>, most_blocks: usize) -> Result<Self> {
        let kernel = Kernel::load(gpu, "farside_bench_floor", 1024, most_blocks)?;
        let (place, ranks) = (Place::Gpu(gpu.clone()), Vec::from_iter(Rank::all(team.size())));
        let team = team.world().derive(&ranks, place.clone(), Health::new())?.team();
        let words = team.expose(Region::new(&place, 3 * ranks.len() * WORD))?;
        let flag_at = |&peer: &Rank| Some(((words.mapped(peer)? + team.rank().index() * WORD) as u64).to_ne_bytes());
        let flags = ranks.iter().map(flag_at).collect::<Option<Vec<_>>>();
        let flags =
            flags.ok_or_else(|| Error::Usage("the GPUs cannot map each other's memory: drop --floor".into()))?;
        gpu.write(words.local().address() + ranks.len() * WORD, flags.as_flattened())?;
        Ok(Self { kernel, words, _team: team })
    }

    /// Times the kernel in place of the trial's calls. One launch stands for all that are made at once.
    pub fn time(&self, trial: &Trial) -> Result<Vec<f64>> {
        let (case, rank) = (&trial.case, trial.rank);
        let sizes = [case.input_bytes(rank), case.output_bytes(rank)];
        let [reads, writes] = sizes.map(|bytes| (case.parts() * bytes).div_ceil(16) as u64);
        let (words, ranks) = (self.words.local().address() as u64, case.ranks as u64);
        let slots = case.slots(rank, |_| trial.bench.buffers());
        trial.time(&|turn| {
            let slot = slots[turn * case.parts()];
            let [input, output] = [slot.input, slot.output].map(|address| address as u64 & !15);
            let job = Job { input, reads, output, writes, words, ranks };
            // SAFETY: the guards leave room to round to 16 bytes, and the words are as the kernel expects.
            unsafe { self.kernel.launch(&job, reads.max(writes).max(ranks) as usize, trial.bench.stream(0)) }
        })
    }
}
