//! Cuts a GPU's calls into launches.

use super::batch::Batches;
use super::call::{Call, Kind};
use super::communicator::{Books, Communicator};
use super::launch::Launcher;
use super::task::Planning;
use crate::Result;
use crate::device::plan::{Role, Step, Task};
use crate::gpu::Stream;

impl Communicator {
    /// Enqueues arranged calls in as few launches as hold them. They wait for all `streams`, and hold all back.
    pub(super) unsafe fn launch(&self, calls: &[Call], streams: &[Stream]) -> Result<()> {
        self.team.world().health().check()?;
        let Books { windows, desk, gpu: Some((launcher, order)), .. } = &mut *self.books.lock() else { return Ok(()) };
        let (planning, (&stream, others)) =
            (Planning { staging: &self.staging, windows }, (&streams[0], &streams[1..]));
        others.iter().try_for_each(|&other| order.link(other, stream))?;
        launcher.clear();
        let batches = Batches::new(planning, calls);
        order.run(stream, |mut overlaps| {
            // SAFETY: the caller's promise.
            let mut flush = |launcher: &mut Launcher| unsafe { launcher.flush(stream, &mut overlaps) };
            for (index, call) in calls.iter().enumerate() {
                let (task, before) =
                    (planning.task(call, &mut desk.steps), index.checked_sub(1).map(|index| &calls[index]));
                let reduces = (call.kind.reduces() || call.kind == Kind::Recv && task.0.role == Role::Local)
                    .then_some(call.datatype);
                if !joins(launcher, before, (call, &task.0, &desk.steps), |count| batches.admits(index, count)) {
                    flush(launcher)?;
                }
                launcher.push(task, &desk.steps, reduces)?;
                if call.bias != 0 {
                    flush(launcher)?;
                    launcher.push(planning.bias(call, &mut desk.steps), &desk.steps, reduces)?;
                    flush(launcher)?;
                }
            }
            flush(launcher)
        })?;
        others.iter().try_for_each(|&other| order.link(stream, other))
    }
}

/// Whether a task can go in the same launch as the call `before` it. `overlaps` says whether it may run beside so many
/// of the calls before it.
fn joins(
    launcher: &Launcher,
    before: Option<&Call>,
    (call, task, steps): (&Call, &Task, &[Step]),
    overlaps: impl Fn(usize) -> bool,
) -> bool {
    let fits = || launcher.fits(1, steps.len(), call.kind.reduces().then_some(call.datatype));
    match (before.map(|before| before.kind.is_pairwise()), call.kind) {
        (None, _) => true,
        // A send leaves room for the receive of its shift: apart, a ring of sends could wait for ever.
        (Some(true), Kind::Send) => launcher.fits(2, 2, None),
        (Some(true), _) => launcher.fits(1, 1, None),
        (Some(false), _) if task.role != Role::Collective => false,
        (Some(false), _) if task.packets => launcher.has_cell() && fits() && overlaps(launcher.bursts()),
        (Some(false), _) => launcher.bursts() == 0 && fits(),
    }
}
