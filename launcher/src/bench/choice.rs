//! Which cases a run has: every combination of the options' lists, or seeded draws from them.

use farside::device::element::{DataType, Op};
use farside::settings::show_bytes;
use farside::{Error, Result, gpu};

use super::case::{Case, Collective, Mode, Needs, Twists};
use super::options::{Arguments, COLLECTIVES, LARGEST, Run};

/// The values that each part of a case may take.
#[derive(Clone)]
struct Lists {
    modes: Vec<Mode>,
    collectives: Vec<Collective>,
    types: Vec<DataType>,
    ops: Vec<Op>,
    odd: Vec<bool>,
    offsets: Vec<[usize; 2]>,
    in_place: Vec<bool>,
    cold: Vec<bool>,
    groups: Vec<usize>,
    besides: Vec<usize>,
    /// The least and the most of each range of sizes.
    ranges: Vec<(usize, usize)>,
}

/// The cases of `run`, the same on every rank. Plain launches come first.
pub fn cases(arguments: &Arguments, run: Run, on_gpu: bool) -> Result<Vec<Case>> {
    let lists = Lists::new(arguments, run, on_gpu);
    if !on_gpu && (arguments.floor || lists.modes != [Mode::Plain] || lists.besides.iter().any(|&side| side > 0)) {
        let why = gpu::why_absent();
        return Err(Error::Usage(format!(
            "graphs, windows, the floor and the matrix product need a GPU ({why}): drop --modes, --floor and --beside"
        )));
    }
    let mut random = fastrand::Rng::with_seed(arguments.seed ^ (run.ranks as u64) << 32);
    let mut cases = match arguments.draws() {
        None => lists.combine(run, arguments.factor.into()),
        Some(count) if !arguments.is_untuned() => lists.draw(run, count, &mut random),
        Some(count) => {
            let families = untuned(arguments, lists, run, count, on_gpu);
            families.iter().flat_map(|(lists, count)| lists.draw(run, *count, &mut random)).collect()
        }
    };
    cases.sort_by_key(|case| (case.collective.joins(), case.mode));
    let room = Needs::of(&cases).room;
    if room > 2 * LARGEST {
        return Err(Error::Usage(format!(
            "the buffers would take {} each: lower --sizes or --group",
            show_bytes(room)
        )));
    }
    Ok(cases)
}

/// What the preset draws from in `run`, and how often.
fn untuned(arguments: &Arguments, lists: Lists, run: Run, count: usize, on_gpu: bool) -> Vec<(Lists, usize)> {
    let within = |least: usize, most: usize| {
        let range = |&(first, last): &(usize, usize)| (first.max(least).min(last).min(most), last.min(most));
        Lists { ranges: lists.ranges.iter().map(range).collect(), ..lists.clone() }
    };
    let (some, few) = (count.div_ceil(4), count.div_ceil(16));
    if run.nodes > 1 || run.communicators > 1 {
        return vec![(within(1, if run.nodes > 1 { 32 << 20 } else { 64 << 20 }), some)];
    }
    let mut families = vec![(lists.clone(), count)];
    if arguments.group.is_empty() {
        families.push((Lists { groups: vec![100, 200, 400], ..within(1, 16 << 10) }, few));
    }
    if arguments.beside.is_empty() && on_gpu {
        families.push((Lists { besides: vec![1024], ..within(1 << 20, 256 << 20) }, few));
    }
    if arguments.collectives.concat().is_empty() && arguments.ranks().iter().max() == Some(&run.ranks) {
        for collective in [Collective::StartUp, Collective::Split] {
            families.push((Lists { collectives: vec![collective], ..within(1024, 1024) }, 1));
        }
    }
    families
}

impl Lists {
    fn new(arguments: &Arguments, run: Run, on_gpu: bool) -> Self {
        use DataType::*;
        fn list<T: Clone>(given: &[T], is_untuned: bool, usual: &[T], untuned: &[T]) -> Vec<T> {
            if given.is_empty() { if is_untuned { untuned } else { usual } } else { given }.to_vec()
        }
        let preset = arguments.is_untuned();
        let switch = |given| list(given, preset, &[false], &[false, true]);
        let possible = &[Mode::Plain, Mode::Graph, Mode::Window][..if !on_gpu {
            1
        } else if run.nodes > 1 {
            2
        } else {
            3
        }];
        let mut modes = list(&arguments.modes, preset, &possible[..possible.len().min(2)], possible);
        modes.sort();
        modes.dedup();
        let collectives = [&COLLECTIVES[..], &[Collective::AllToAllV]].concat();
        let offsets = [[0, 0], [0, 0], [0, 0], [1, 1], [3, 0], [5, 7]];
        let largest = if on_gpu { 1 << 30 } else { 64 << 20 };
        Self {
            modes,
            collectives: list(&arguments.collectives.concat(), preset, &[], &collectives),
            types: list(&arguments.types.concat(), preset, &[F32], &[F16, Bf16, E4m3, E5m2, I8, U8, I32, I64, F32]),
            ops: list(&arguments.ops.concat(), preset, &[Op::Sum], &[Op::Sum, Op::Avg, Op::PreMulSum]),
            odd: switch(&arguments.counts),
            offsets: list(&arguments.offsets, preset, &[[0, 0]], &offsets),
            in_place: switch(&arguments.places),
            cold: switch(&arguments.cache),
            groups: list(&arguments.group, false, &[1], &[]),
            besides: list(&arguments.beside, false, &[0], &[]),
            ranges: list(&arguments.sizes, preset, &[(1 << 10, 256 << 20)], &[(4, largest)]),
        }
    }

    /// The case that has the values which `pick` chooses, given each list's length. The last list comes first.
    fn case(&self, run: Run, size: usize, mut pick: impl FnMut(usize) -> usize) -> Case {
        macro_rules! choose {
            ($($name:ident: $list:ident),*) => { $(let $name = self.$list[pick(self.$list.len())];)* };
        }
        choose!(beside: besides, group: groups, cold: cold, in_place: in_place, offsets: offsets, odd: odd);
        choose!(op: ops, datatype: types, collective: collectives, mode: modes);
        let (Run { ranks, nodes, communicators }, in_place) = (run, in_place && collective.works_in_place());
        let offsets = if in_place { [offsets[0]; 2] } else { offsets };
        let (mode, twists) = match collective.joins() {
            true => (Mode::Plain, Twists { nodes, ..Twists::NONE }),
            false => (mode, Twists { odd, offsets, in_place, cold, group, beside, communicators, nodes }),
        };
        Case { collective, datatype, op: collective.reduces().then_some(op), mode, ranks, size, twists }
    }

    /// Every combination, in series that differ only in size.
    fn combine(&self, run: Run, factor: usize) -> Vec<Case> {
        let steps = |&(least, most): &(usize, usize)| {
            std::iter::successors(Some(least), move |size| Some(size * factor).filter(|&size| size <= most))
        };
        let (mut cases, mut seen) = (Vec::new(), std::collections::HashSet::new());
        for mut digits in 0.. {
            let case = self.case(run, 0, |length| {
                let digit = digits % length;
                digits /= length;
                digit
            });
            if digits > 0 {
                break;
            }
            // Not every list bears on every collective.
            if seen.insert(case.series()) {
                cases.extend(self.ranges.iter().flat_map(steps).map(|size| Case { size, ..case }));
            }
        }
        cases
    }

    /// So many cases, with sizes whose logarithm is uniform within a range.
    fn draw(&self, run: Run, count: usize, random: &mut fastrand::Rng) -> Vec<Case> {
        let one = |_| {
            let (least, most) = self.ranges[random.usize(..self.ranges.len())];
            let size = least as f64 * (most as f64 / least as f64).powf(random.f64());
            self.case(run, size as usize, |length| random.usize(..length))
        };
        (0..count).map(one).collect()
    }
}
