//! NCCL's tuner plugins, versions 2 to 7.

use std::ffi::c_int;
use std::mem::transmute;

use super::variables::{MEANINGS, PACKETS};
use crate::collective::call::Kind;
use crate::collective::cost::{Advice, Choice, Fabric};
use crate::collective::staging::Staging;
use crate::plugins::{self, Opened};
use crate::world::Team;
use crate::{Result, settings};

/// How the plugin is found.
pub static TUNER: plugins::Kind =
    plugins::Kind { word: "tuner", setting: &settings::TUNER_PLUGIN, symbol: "ncclTunerPlugin_v", versions: 2..=7 };

/// Microseconds for each of NCCL's algorithms and protocols.
type Times = [[f32; 3]; 7];
const UNUSABLE: f32 = -1.0;

type InitV2 = unsafe extern "C" fn(usize, usize, usize, &mut usize) -> c_int;
type InitV5 = unsafe extern "C" fn(&mut usize, u64, usize, usize, usize, *mut [c_int; 3], *mut f64) -> c_int;
type AskV2 =
    unsafe extern "C" fn(usize, c_int, usize, c_int, c_int, c_int, &mut c_int, &mut c_int, &mut c_int) -> c_int;
type AskV3 = unsafe extern "C" fn(usize, c_int, usize, c_int, &mut Times, c_int, c_int, &mut c_int) -> c_int;
type AskV4 = unsafe extern "C" fn(usize, c_int, usize, c_int, &mut Times, c_int, c_int, c_int, &mut c_int) -> c_int;

/// How every version's table starts.
#[derive(Clone, Copy)]
#[repr(C)]
struct Functions {
    name: usize,
    init: usize,
    ask: usize,
    end: Option<unsafe extern "C" fn(usize) -> c_int>,
}

/// A plugin's context for one communicator.
pub struct Tuner {
    version: u32,
    functions: Functions,
    context: usize,
    /// What the plugin was given the addresses of: the NVLink domains, and NCCL's model of costs, which has no use here.
    _lent: Box<([c_int; 3], [f64; 256])>,
}

impl Tuner {
    pub fn start(team: &Team, staging: &Staging, id: u64) -> Result<Option<Self>> {
        let (ranks, nodes) = (team.size(), staging.layout.nodes());
        let widths = || nodes.iter().map(|node| node.len() as c_int);
        let domains = [nodes.len() as c_int, widths().min().unwrap_or(1), widths().max().unwrap_or(1)];
        let start = |Opened { file, version, table }| {
            // SAFETY: the symbol is a table of that version.
            let functions = unsafe { *(table as *const Functions) };
            if functions.init == 0 || functions.ask == 0 {
                return Err("lacks init or getCollInfo".into());
            }
            let (mut context, mut lent, log) = (0, Box::new((domains, [0.0; 256])), plugins::logger());
            // SAFETY: the version says which function it is.
            let code = unsafe {
                match version {
                    ..5 => transmute::<usize, InitV2>(functions.init)(ranks, nodes.len(), log, &mut context),
                    _ => {
                        let (init, constants) = (transmute::<usize, InitV5>(functions.init), lent.1.as_mut_ptr());
                        init(&mut context, id, ranks, nodes.len(), log, &raw mut lent.0, constants)
                    }
                }
            };
            if code != 0 {
                return Err(format!("does not start ({})", plugins::explain("init", code)));
            }
            tracing::info!("the tuner plugin {file} (v{version}) advises rank {} of {ranks}", team.rank());
            Ok(Self { version, functions, context, _lent: lent })
        };
        TUNER.load_or_from_net(staging.fabric == Fabric::Xgmi, start)
    }

    /// The plugin's advice on a call whose larger buffer has `bytes`. `plan` says what would come of some advice.
    pub fn ask(&self, kind: Kind, bytes: usize, plan: impl Fn(Advice) -> Choice) -> Advice {
        // NCCL asks about these five alone, and plugins index arrays by them.
        let Some(function) = kind.nccl_number().filter(|&number| number < 5).map(c_int::from) else {
            return Advice::default();
        };
        let entry = |row: usize, column: usize| Advice {
            algorithm: MEANINGS[row],
            packets: Some(PACKETS[column]),
            blocks: None,
        };
        let entries = || (0..MEANINGS.len()).flat_map(|row| (0..PACKETS.len()).map(move |column| (row, column)));
        let mut offered: Times = [[UNUSABLE; 3]; 7];
        for (row, column) in entries() {
            let choice = plan(entry(row, column));
            offered[row][column] = if choice.packets == PACKETS[column] { choice.microseconds } else { UNUSABLE };
        }
        let (mut times, mut channels, Self { context, functions, .. }) = (offered, 0, self);
        // SAFETY: the version says which function it is.
        let code = unsafe {
            match self.version {
                2 => {
                    let (ask, mut row, mut column) = (transmute::<usize, AskV2>(functions.ask), -1, -1);
                    let code = ask(*context, function, bytes, 0, 0, 1, &mut row, &mut column, &mut channels);
                    let chosen = times.get_mut(row as usize).and_then(|times| times.get_mut(column as usize));
                    chosen.into_iter().for_each(|time| *time = 0.0);
                    code
                }
                3 => transmute::<usize, AskV3>(functions.ask)(
                    *context,
                    function,
                    bytes,
                    1,
                    &mut times,
                    7,
                    3,
                    &mut channels,
                ),
                _ => transmute::<usize, AskV4>(functions.ask)(
                    *context,
                    function,
                    bytes,
                    1,
                    &mut times,
                    7,
                    3,
                    0,
                    &mut channels,
                ),
            }
        };
        if code != 0 {
            return Advice::default();
        }
        let usable = || entries().filter(|&(row, column)| offered[row][column] != UNUSABLE);
        let has_spoken = usable().any(|(row, column)| times[row][column] != offered[row][column]);
        let candidates = usable().filter(|&(row, column)| has_spoken && times[row][column] >= 0.0);
        let best = candidates.min_by(|a, b| times[a.0][a.1].total_cmp(&times[b.0][b.1]));
        let blocks = (channels > 0).then(|| channels.min(255) as u8);
        Advice { blocks, ..best.map_or(Advice::default(), |(row, column)| entry(row, column)) }
    }
}

impl Drop for Tuner {
    fn drop(&mut self) {
        // SAFETY: the context is this plugin's, and is not used again.
        _ = self.functions.end.map(|end| unsafe { end(self.context) });
    }
}
