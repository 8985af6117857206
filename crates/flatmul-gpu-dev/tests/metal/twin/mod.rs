//! Metal's twin on the host. It compiles a native program's whole text with a C++ compiler, against stand-ins for Apple's
//! headers, and checks every access to a buffer.
//!
//! It shows faults in indices, tails, decoding and barriers. It cannot show that Apple's compiler takes the text, how the hardware
//! rounds, or any speed.

mod compiler;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use flatmul_core::{Result, declare, ensure, error};
use flatmul_wgpu::{Signature, Twin, TwinKernel};
use libloading::Library;

pub use self::compiler::{check_address_spaces, clang, has_compiler};
use crate::fibers::{Entry, Launch, Run};

declare! {
    /// How a twin differs from the hardware that the kernels are written for.
    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    pub enum Quirk {
        #[default]
        Faithful,
        /// Its compiler has an older language, without tensors.
        RefusesTensors,
        WrongTensors,
        /// Only the tensors of attention's second product are wrong.
        WrongUnlessTransposed,
        /// Tensors are right, but each row has an order of summation of its own.
        OrderFollowsRow,
        /// Tensors are right, but lie otherwise in the lanes.
        OtherLayout,
        /// Matrices are right, but are not a chain of fused multiply-adds.
        MatricesAddLast,
        WrongEverywhere,
    }

    /// A buffer's addresses.
    struct Span {
        start: usize,
        end: usize,
        /// The address of a u32 for each byte, which counts its accesses, or 0.
        counts: usize,
    }

    struct Dispatch {
        grid: [usize; 3],
        quirk: Quirk,
    }
}

/// For each dispatch of a product, how often it read each byte of its weights.
pub type Reads = Arc<Mutex<Vec<Vec<u32>>>>;

#[derive(Clone, Default)]
pub struct HostTwin {
    pub quirk: Quirk,
    pub reads: Option<Reads>,
}

impl Twin for HostTwin {
    fn compile(&self, text: &str) -> Result<Box<dyn TwinKernel>> {
        let library = compiler::load(text, if self.quirk == Quirk::RefusesTensors { 320 } else { 400 })?;
        let (signature, missing) = (Signature::of(text), |cause| error!(Device, "{cause}"));
        // SAFETY: these are the types that the compiler's wrapper and runtime.cpp give them.
        let (entry, run) = unsafe {
            (
                *library.get(c"run_thread_of_entry").map_err(missing)?,
                *library.get(c"run_dispatch").map_err(missing)?,
            )
        };
        let weights = signature.arguments.iter().position(|argument| argument.declaration == "Input weights");
        Ok(Box::new(Loaded {
            twin: self.clone(),
            threads: signature.threads,
            weights,
            entry,
            run,
            _library: library,
        }))
    }
}

struct Loaded {
    twin: HostTwin,
    threads: usize,
    /// Which buffer has a product's weights.
    weights: Option<usize>,
    entry: Entry,
    run: Run,
    _library: Arc<Library>,
}

impl TwinKernel for Loaded {
    fn run(&self, grid: [usize; 3], memory: &mut [u8], buffers: &[Range<usize>]) -> Result<()> {
        let legal = self.threads <= 1024 && grid.iter().all(|&side| side <= 65_535);
        ensure!(legal, Device, "wgpu would refuse {grid:?} threadgroups of {}", self.threads);
        let base = memory.as_mut_ptr().expose_provenance();
        let span = |own: &Range<usize>| Span { start: base + own.start, end: base + own.end, counts: 0 };
        let (mut spans, mut counts) = (Vec::from_iter(buffers.iter().map(span)), Vec::<u32>::new());
        let counted = self.weights.zip(self.twin.reads.as_ref());
        if let Some((weights, _)) = counted {
            counts.resize(buffers[weights].len(), 0);
            spans[weights].counts = counts.as_mut_ptr().expose_provenance();
        }
        let dispatch = Dispatch { grid, quirk: self.twin.quirk };
        let launch = Launch {
            kernel: self.entry as usize,
            parameters: (&raw const dispatch).expose_provenance(),
            blocks: grid.iter().product(),
            threads: self.threads,
            cluster: 1,
            shared_bytes: 32 << 10,
            spans: spans.as_ptr().expose_provenance(),
            span_count: spans.len(),
        };
        // SAFETY: both functions stay loaded, and the spans lie in `memory`.
        unsafe { launch.run(self.run)? };
        if let Some((_, reads)) = counted {
            reads.lock().unwrap().push(counts);
        }
        Ok(())
    }
}
