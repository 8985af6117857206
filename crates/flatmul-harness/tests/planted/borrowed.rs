//! The operations that the plain back end borrows from the CPU's, with faults planted around them.

use std::sync::atomic::Ordering;

use flatmul::Mask;
use flatmul_core::backend::Context;
use flatmul_core::planner::Choice;
use flatmul_core::problem::{Attention, AttentionEdges, AttentionOperands, Problem};
use flatmul_core::{Layout, Operand};

use crate::Fault::*;
use crate::device::Loops;
use crate::kernels::{Bus, Compute};

/// # Safety
/// As for `Launch::run`.
pub unsafe fn on_cpu<P: Problem>(kernel: &Loops, problem: P, operands: &P::Operands) {
    let cpu = flatmul_cpu::open(flatmul_cpu::Options { threads: Some(1), pool: None }).unwrap();
    let choice = Choice::cheapest(P::kernels(&*cpu), problem).unwrap();
    let scratch = cpu.allocate(choice.kernel().scratch_bytes(&problem)).unwrap();
    // SAFETY: the caller's conditions, and the scratch is as large as the kernel asks.
    unsafe {
        choice.load().unwrap().run(operands, Context { scratch: scratch.address(), stream: None }).unwrap()
    };
    if !kernel.has(BadIndexIsSilent) {
        kernel.state.status.fetch_or(cpu.take_status().unwrap(), Ordering::Relaxed);
    }
}

fn narrow(array: &mut Operand, axis: usize, start: usize, length: usize) {
    let (layout, offset) = array.layout.narrow(axis, start..start + length).unwrap();
    (array.layout, array.address) = (layout, array.address + offset * array.dtype.size());
}

impl Compute for Attention {
    fn edges(kernel: &Loops) -> AttentionEdges {
        AttentionEdges { rows: kernel.rows, block: 8, run: 16, partitions: 4 }
    }

    unsafe fn compute(&self, kernel: &Loops, operands: &AttentionOperands, _context: Context) {
        let (mut problem, mut operands) = (self.sized(operands), *operands);
        let (Attention { queries, keys, .. }, whole) =
            (problem, operands.sequences.key_counts.is_none() && operands.sequences.page_table.is_none());
        let AttentionOperands { k, v, scale, sinks, sequences, .. } = &mut operands;
        let mut keep = |count: usize| {
            [&mut k.elements, &mut v.elements].map(|array| narrow(array, 2, 0, keys.min(count)))
        };
        match kernel.state.fault {
            Some(CausalCornerIsTopLeft) if whole && self.mask == Mask::Causal => drop(keep(queries)),
            Some(LastPartitionIsDropped) if whole => drop(keep(48)),
            Some(LiveLengthIsTheHeadStride) => {
                k.elements.layout = Layout::contiguous(k.elements.layout.shape()).unwrap()
            }
            Some(AllHeadsReadTheFirst) if self.kv_heads > 1 => {
                let [outer, _, slot, element] = k.elements.strides();
                k.elements.layout =
                    Layout::new(k.elements.layout.shape(), &[outer, 0, slot, element]).unwrap();
            }
            Some(ScaleIsIgnored) => *scale = 1.0,
            Some(SinksAreDropped) => *sinks = None,
            Some(WindowIsOneTooWide) => problem.window = problem.window.map(|window| window + 1),
            Some(FirstPositionIsIgnored) => sequences.first_positions = None,
            Some(TreeIsAChain) if self.mask == Mask::Tree => {
                (problem.mask, operands.mask) = (Mask::Causal, None)
            }
            Some(CapIsIgnored) => problem.capped = false,
            _ => {}
        }
        // SAFETY: only the operands and the guards around them are reached.
        let bus = unsafe {
            on_cpu(kernel, problem, &operands);
            Bus::new()
        };
        let spoil = |value: f32| match kernel.state.fault {
            Some(EmptyRowIsNan) if value == 0.0 => f32::NAN,
            Some(BitsFollowQueries) if queries == 1 => value * 1.01,
            _ => value,
        };
        bus.write(&operands.out, bus.read(&operands.out).into_iter().map(spoil));
    }
}
