//! A team's typed collectives: the checks of their buffers, and the choice between a plan and a fold on the host.

use bytemuck::Pod;

use super::operand::{Buffer, Operand};
use super::{Input, Number, Op, Output, Team};
use crate::api::direct;
use crate::api::scan::{self, Span};
use crate::collective::{Call, Kind};
use crate::device::element::DataType;
use crate::{Error, Rank, Result};

/// Collectives that move data. The shorter buffer is one block, and the longer has a block for each member.
impl Team {
    /// Copies the root's `data` to every other member's.
    #[inline]
    pub fn broadcast<'a, T: Pod>(&self, data: impl Into<Output<'a, T>>, root: Rank) -> Result<()> {
        let data = data.into();
        self.transfer(Kind::Broadcast, Input(data.0), data, root)
    }

    /// Gives every member all inputs, in rank order.
    #[inline]
    pub fn all_gather<'a, T: Pod>(
        &self,
        input: impl Into<Input<'a, T>>,
        output: impl Into<Output<'a, T>>,
    ) -> Result<()> {
        self.transfer(Kind::AllGather, input.into(), output.into(), Rank(0))
    }

    /// Gives member `r` the `r`-th block of every input, in rank order. Both buffers have a block for each member.
    #[inline]
    pub fn all_to_all<'a, T: Pod>(
        &self,
        input: impl Into<Input<'a, T>>,
        output: impl Into<Output<'a, T>>,
    ) -> Result<()> {
        self.transfer(Kind::AllToAll, input.into(), output.into(), Rank(0))
    }

    /// Gives the root all inputs, in rank order. The others' `output` is ignored, and may be empty.
    #[inline]
    pub fn gather<'a, T: Pod>(
        &self,
        input: impl Into<Input<'a, T>>,
        output: impl Into<Output<'a, T>>,
        root: Rank,
    ) -> Result<()> {
        self.transfer(Kind::Gather, input.into(), output.into(), root)
    }

    /// Gives member `r` the `r`-th block of the root's input. The others' `input` is ignored, and may be empty.
    #[inline]
    pub fn scatter<'a, T: Pod>(
        &self,
        input: impl Into<Input<'a, T>>,
        output: impl Into<Output<'a, T>>,
        root: Rank,
    ) -> Result<()> {
        self.transfer(Kind::Scatter, input.into(), output.into(), root)
    }

    #[inline(always)]
    fn transfer<T: Pod>(&self, kind: Kind, input: Input<T>, output: Output<T>, root: Rank) -> Result<()> {
        let (count, buffers) = self.measure(kind, kind.name(), [input.0, output.0], root)?;
        let call = Call { root, ..Call::new(kind, 0, 0, count * size_of::<T>(), DataType::U8) };
        // SAFETY: `measure` has checked the root and the buffers, and `output` is borrowed for writing.
        unsafe {
            if kind.is_rooted() && call.count >= direct::BYTES && self.run_direct(call, buffers)? {
                return Ok(());
            }
            self.run(call, buffers)
        }
    }

    /// Checks a call's arguments, and gives the elements in a block.
    #[inline(always)]
    fn measure<T: Pod>(
        &self,
        kind: Kind,
        name: &str,
        [input, output]: [Operand<T>; 2],
        root: Rank,
    ) -> Result<(usize, [Buffer; 2])> {
        self.check(root)?;
        let count = match kind {
            Kind::Scatter | Kind::ReduceScatter => output.len(),
            Kind::AllToAll => input.len().div_ceil(self.size()),
            _ => input.len(),
        };
        let [inputs, outputs] = kind.blocks(self.size(), root == self.rank() || kind == Kind::Broadcast);
        let buffer = |operand: Operand<T>, blocks: usize, role| match blocks {
            0 => Ok(Buffer::default()),
            _ => operand.buffer(self, count.saturating_mul(blocks), || format!("the {role} of this {name}")),
        };
        let (input, output) = (buffer(input, inputs, "input")?, buffer(output, outputs, "output")?);
        let in_place = input == output && matches!(kind, Kind::AllReduce | Kind::Reduce | Kind::Broadcast);
        if input.address < output.address + output.bytes && output.address < input.address + input.bytes && !in_place {
            return Err(Error::Argument(format!("the input and the output of this {name} overlap")));
        }
        Ok((count, [input, output]))
    }
}

/// Collectives that combine elements. The same inputs on the same nodes give the same bits, on the host and on GPUs.
///
/// Scans, bitwise operations and 16-bit integers are computed on the host, in rank order.
impl Team {
    /// Gives every member the reduction of all inputs, element by element.
    ///
    /// ```
    /// # let world = farside::World::init()?;
    /// let mut total = [0; 2];
    /// world.all_reduce(&[1, 10], &mut total, farside::Op::Sum)?;
    /// assert_eq!(total, [world.size(), 10 * world.size()]);
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[inline]
    pub fn all_reduce<'a, T: Number>(
        &self,
        input: impl Into<Input<'a, T>>,
        output: impl Into<Output<'a, T>>,
        op: Op,
    ) -> Result<()> {
        self.combine(Kind::AllReduce, input.into(), output.into(), op, Rank(0))
    }

    /// An [`all_reduce`](Self::all_reduce) whose result replaces its input.
    #[inline]
    pub fn all_reduce_in_place<'a, T: Number>(&self, data: impl Into<Output<'a, T>>, op: Op) -> Result<()> {
        let data = data.into();
        self.combine(Kind::AllReduce, Input(data.0), data, op, Rank(0))
    }

    /// Gives the root the reduction of all inputs. The others' `output` is ignored, and may be empty.
    #[inline]
    pub fn reduce<'a, T: Number>(
        &self,
        input: impl Into<Input<'a, T>>,
        output: impl Into<Output<'a, T>>,
        op: Op,
        root: Rank,
    ) -> Result<()> {
        self.combine(Kind::Reduce, input.into(), output.into(), op, root)
    }

    /// Gives member `r` the reduction of every input's `r`-th block, which is as long as `output`.
    #[inline]
    pub fn reduce_scatter<'a, T: Number>(
        &self,
        input: impl Into<Input<'a, T>>,
        output: impl Into<Output<'a, T>>,
        op: Op,
    ) -> Result<()> {
        self.combine(Kind::ReduceScatter, input.into(), output.into(), op, Rank(0))
    }

    /// Gives each member the reduction of the inputs up to and with its own.
    #[inline]
    pub fn scan<'a, T: Number>(
        &self,
        input: impl Into<Input<'a, T>>,
        output: impl Into<Output<'a, T>>,
        op: Op,
    ) -> Result<()> {
        self.prefix("scan", Span::Inclusive, input.into(), output.into(), op)
    }

    /// Gives each member the reduction of the inputs before its own. The first gets the identity of `op`, such as 0 for
    /// a sum.
    #[inline]
    pub fn exclusive_scan<'a, T: Number>(
        &self,
        input: impl Into<Input<'a, T>>,
        output: impl Into<Output<'a, T>>,
        op: Op,
    ) -> Result<()> {
        self.prefix("exclusive scan", Span::Exclusive(identity(op)?), input.into(), output.into(), op)
    }

    #[inline(always)]
    fn combine<T: Number>(&self, kind: Kind, input: Input<T>, output: Output<T>, op: Op, root: Rank) -> Result<()> {
        let (count, buffers) = self.measure(kind, kind.name(), [input.0, output.0], root)?;
        if let Some((datatype, op)) = T::PLANNED.zip(op.planned()) {
            let call = Call { root, reduction: op.into(), ..Call::new(kind, 0, 0, count, datatype) };
            // SAFETY: `measure` has checked the root and the buffers, and `output` is borrowed for writing.
            return unsafe { self.run(call, buffers) };
        }
        if kind == Kind::AllReduce {
            return self.prefix(kind.name(), Span::All, input, output, op);
        }
        let all = self.fold_copy((kind.name(), op, root), Span::All, &input)?;
        match kind {
            Kind::ReduceScatter => output.fill(&all[self.rank().index() * count..][..count]),
            _ if root != self.rank() => Ok(()),
            _ => output.fill(&all),
        }
    }

    fn prefix<T: Number>(&self, name: &str, span: Span<T>, input: Input<T>, output: Output<T>, op: Op) -> Result<()> {
        let (count, [from, to]) = self.measure(Kind::AllReduce, name, [input.0, output.0], Rank(0))?;
        if self.shared.pe.all().world().place().gpu().is_some() {
            return output.fill(&self.fold_copy((name, op, Rank(0)), span, &input)?);
        }
        // SAFETY: `measure` has checked the buffers, which are on the host, and `output` is borrowed for writing.
        unsafe { self.fold((name, op, Rank(0)), span, (from.address as _, to.address as _), count) }
    }

    fn fold_copy<T: Number>(&self, what: (&str, Op, Rank), span: Span<T>, input: &Input<T>) -> Result<Vec<T>> {
        let mut data = input.to_vec()?;
        let place = data.as_mut_ptr();
        // SAFETY: the vector has that many elements.
        unsafe { self.fold(what, span, (place, place), data.len()) }.and(Ok(data))
    }

    /// # Safety
    /// As for [`scan::fold`].
    unsafe fn fold<T: Number>(
        &self,
        what @ (name, op, root): (&str, Op, Rank),
        span: Span<T>,
        buffers: (*const T, *mut T),
        count: usize,
    ) -> Result<()> {
        identity::<T>(op)?;
        let (heap, on_host) = (self.shared.pe.heap(), self.shared.pe.all().world().place().gpu().is_none());
        let place = |address| Some((&**heap.segment(), heap.offset_of(address).filter(|_| on_host)?));
        let places = place(buffers.0 as usize).zip(place(buffers.1 as usize)).map(Into::into);
        let what = (what, |elements: &str| format!("{name} of {elements} ({op:?}, root {root})"));
        // SAFETY: the caller's promise, and any bits are a `T`.
        unsafe { scan::fold(&self.exchange(), what, span, buffers, places, count, move |a, b| a.combine(b, op)) }?;
        // As in `run`: keep the compiler from reading memory that peers write in place of a copy of it.
        // SAFETY: the assembly is empty.
        unsafe { std::arch::asm!("/* {0} */", in(reg) buffers.1, options(nostack, preserves_flags)) };
        Ok(())
    }
}

fn identity<T: Number>(op: Op) -> Result<T> {
    let name = std::any::type_name::<T>();
    T::identity(op).ok_or_else(|| Error::Argument(format!("Op::{op:?} takes integers, not {name}")))
}
