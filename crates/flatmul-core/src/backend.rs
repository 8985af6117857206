//! What a device must supply: memory, a layout for weights, and kernels.

use std::ops::Range;
use std::time::Instant;

use crate::format::Placed;
use crate::packing::{Joined, Magnitudes};
use crate::planner::{Accepted, Cost, Declined};
use crate::problem::{
    Attention, Convolution, DeltaRule, Fused, Hadamard, Layers, Lookup, Matmul, Problem, Rotated,
    RotatedOperands,
};
use crate::{DType, Encoding, Matrix, Operand, Packing, Precision, Result};

/// Every allocation, prepared matrix and scratch area starts at a multiple of this.
pub const ALIGNMENT: usize = 256;

/// The bit of the status word that an index out of range sets.
pub const BAD_INDEX: u32 = 1;

/// A thread pool that a caller lends to the CPU device.
#[deny(missing_docs)]
pub trait ThreadPool: Send + Sync {
    /// The most threads that [`Self::broadcast`] uses.
    fn threads(&self) -> usize;

    /// Calls `job` once on each of up to [`Self::threads`] threads, and returns when every call has returned.
    ///
    /// The calls share out the work among themselves, so any number of them gives the same result. The
    /// calling thread may hold a lock of the device, so while it waits it must not take up other work that
    /// uses the device, as a worker of a work-stealing pool would.
    fn broadcast(&self, job: &(dyn Fn() + Sync));
}

/// Memory of a device. Dropping it waits for the device's own stream.
///
/// # Safety
/// The address never changes, and until the drop the bytes that were asked for are this object's alone.
pub unsafe trait Memory: Send + Sync {
    fn address(&self) -> usize;
}

/// A program for a device's run-time compiler.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// The constants that specialise the files.
    pub settings: String,
    /// The files' texts, in order.
    pub files: &'static [&'static str],
    /// Text that follows the files, such as the kernels that are written from row-wise functions.
    pub generated: String,
}

impl Source {
    /// The whole program as one text.
    pub fn text(&self) -> String {
        format!("{}{}{}", self.settings, self.files.concat(), self.generated)
    }

    /// What tells it from other programs. The address of the list of files is quicker to hash than their text.
    pub fn key(&self) -> (String, usize) {
        (format!("{}{}", self.settings, self.generated), self.files.as_ptr().addr())
    }
}

/// One way to run problems of type `P`. Kernels that accept the same problem give the same bits.
///
/// # Safety
/// The launch that [`Self::load`] gives reads only a call's operands, and writes only its outputs, the status word and
/// [`Self::scratch_bytes`] of its scratch. That holds whatever the inputs and the scratch contain.
pub unsafe trait Kernel<P: Problem>: Send + Sync {
    /// Unique among a device's kernels for `P`, without spaces. Not stable between releases.
    fn name(&self) -> String;

    /// The sizes at which this kernel's loops turn over, for the harness to test around. See [`Problem::Edges`].
    fn edges(&self, problem: &P) -> P::Edges;

    /// Whether it is kept for what the device's other kernels decline, and so may accept nothing at all.
    fn is_fallback(&self) -> bool {
        false
    }

    /// Tries the device on problems of this kind, where it is not trusted unseen. The planner calls this before
    /// [`Self::cost`]. The outcome holds for as long as the device is open, and at every size.
    fn qualify(&self, _problem: &P) {}

    /// A pure function of the problem and the device's description, which includes what [`Self::qualify`] has found.
    fn cost(&self, problem: &P) -> Result<Cost, Declined>;

    /// Enough for any sizes up to the problem's bounds.
    fn scratch_bytes(&self, _problem: &P) -> usize {
        0
    }

    /// What [`Self::load`] compiles.
    fn sources(&self, _problem: &P) -> Vec<Source> {
        Vec::new()
    }

    fn load(&self, problem: Accepted<'_, P>) -> Result<Box<dyn Launch<P>>>;
}

/// What a run borrows beside its operands.
#[derive(Clone, Copy, Debug)]
pub struct Context {
    /// The address of the kernel's scratch bytes. Their content is arbitrary.
    pub scratch: usize,
    /// A stream of the caller's, in place of the device's own.
    pub stream: Option<usize>,
}

/// A kernel that is ready to run.
pub trait Launch<P: Problem>: Send + Sync {
    /// Runs or enqueues one call, without allocating, compiling or waiting for the device.
    ///
    /// # Safety
    /// `operands` passed [`Problem::check`] for the problem that was loaded, and the output is not empty. They
    /// and the scratch lie in this device's memory, aligned to their element, and stay alive until the work
    /// ends. Nothing else reaches the output or the scratch in that time, and nothing writes the inputs.
    unsafe fn run(&self, operands: &P::Operands, context: Context) -> Result<()>;

    /// [`Self::run`] of a product, with the same bits, from weights that are not prepared. It may allocate.
    ///
    /// # Safety
    /// The same, except that the operands' own weights are not read. `weights` have the problem's packing.
    unsafe fn run_unprepared(
        &self,
        _weights: &Joined<'_>,
        _operands: &P::Operands,
        _context: Context,
    ) -> Result<()> {
        Err(crate::error!(Unsupported, "this device multiplies only by prepared weights"))
    }
}

/// A launch that puts the columns of x in the order of weights that have one (act-order).
pub trait ColumnGather: Send + Sync {
    /// Gives column `j` of `y` that column of `x` which element `j` of `places`, an f32, names.
    ///
    /// # Safety
    /// As for [`Launch::run`]. `x` and `y` are `[M, K]` of the problem that this was loaded for. `y` has no gaps and starts at
    /// a multiple of [`ALIGNMENT`]. `places` are one row of K of an allocation, and each is a column.
    unsafe fn run(&self, x: &Operand, places: &Operand, y: &Operand, context: Context) -> Result<()>;
}

/// A launch that does a row-wise function and the rotation of its output, with the bits of the two separate ones.
pub trait Rotating: Send + Sync {
    /// Returns whether it took the call. Otherwise it has done nothing.
    ///
    /// # Safety
    /// As for [`Launch::run`], of the problem that this was loaded for.
    unsafe fn try_run(&self, operands: &RotatedOperands, context: Context) -> Result<bool>;
}

/// A stream that records the launches that are put on it, and runs none.
///
/// # Safety
/// The stream is valid until this is finished or dropped, and the replay runs just what was put on it, in order.
pub unsafe trait Capture {
    /// The value for [`Context::stream`].
    fn stream(&self) -> usize;

    fn finish(self: Box<Self>) -> Result<Box<dyn Replay>>;
}

/// Recorded launches. Dropping this waits for the device's own stream.
pub trait Replay: Send + Sync {
    /// Enqueues them on the device's own stream.
    ///
    /// # Safety
    /// The conditions of [`Launch::run`] hold anew for each.
    unsafe fn run(&self) -> Result<()>;
}

/// The work of a call, for [`Backend::floor_micros`].
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// Bytes of weights, or of keys and values.
    pub bytes: f64,
    /// Arithmetic operations; a multiply-add is two.
    pub operations: f64,
    pub dtype: DType,
    pub precision: Precision,
}

/// Work on stored weights that lie in a device's memory. The results have the bytes that the host computes, but for
/// the payloads of NaNs. Each method but [`Self::enqueue_prepare`] returns when its work is done.
///
/// The safety condition of each is that all addresses are this device's, aligned, and that the caller may read the
/// inputs and write the outputs.
#[allow(clippy::missing_safety_doc, reason = "the trait states it")]
pub trait Converter {
    /// From dense weights `[N, K]` to a format that has scales and a quantizer.
    unsafe fn quantize(&self, dense: &Placed, to: &Placed) -> Result<()>;

    /// To dense weights whose axes lie in the same order.
    unsafe fn dequantize(&self, from: &Placed, dense: &Placed) -> Result<()>;

    /// [`Backend::pack`] and [`Magnitudes::of`]. The bytes at `address` may hold anything.
    unsafe fn prepare(&self, packing: &Packing, siblings: &[Placed], address: usize) -> Result<Magnitudes>;

    /// [`Self::prepare`] of one dense matrix, put on the context's stream without a wait. It takes no scratch.
    /// The next launch may treat the result as any prepared weights, and so load it early.
    unsafe fn enqueue_prepare(
        &self,
        packing: &Packing,
        from: &Placed,
        address: usize,
        context: Context,
    ) -> Result<()>;
}

/// A device.
///
/// # Safety
/// The runtime trusts every answer when it makes addresses. [`Self::is_host`] does not lie, allocations have the size and
/// alignment asked for, and the kernels and the converter are made for this device's memory and for a layout of
/// [`Self::packed_bytes`]. Its own stream runs work in the order of the calls, and waiting for it covers all of that.
pub unsafe trait Backend: Send + Sync {
    /// The hardware's name, such as `NVIDIA H100 80GB HBM3`.
    fn name(&self) -> String;

    /// Which kernels have been set aside so far, and why, for people to read.
    fn remarks(&self) -> Vec<String> {
        Vec::new()
    }

    /// Whether its addresses are the host's.
    fn is_host(&self) -> bool;

    /// Zeroed memory at a multiple of [`ALIGNMENT`].
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Copies to the device, after all work on its own stream.
    ///
    /// # Safety
    /// `bytes.len()` bytes at `address` are this device's, and the caller may write them.
    unsafe fn write(&self, address: usize, bytes: &[u8]) -> Result<()>;

    /// Copies from the device, after all work on its own stream.
    ///
    /// # Safety
    /// `bytes.len()` bytes at `address` are this device's, and the caller may read them.
    unsafe fn read(&self, address: usize, bytes: &mut [u8]) -> Result<()>;

    /// Waits for all work on the device's own stream.
    fn synchronize(&self) -> Result<()>;

    /// Waits, and returns and clears the status word.
    fn take_status(&self) -> Result<u32>;

    /// How many segments K is cut into. It follows from these arguments and the device's model alone.
    fn segments(&self, encoding: Encoding, rows: usize, columns: usize) -> usize;

    /// The size of the prepared layout.
    fn packed_bytes(&self, packing: &Packing) -> usize;

    /// Repacks weights, without loss, into [`Self::packed_bytes`] bytes of the host's that hold zeros.
    fn pack(&self, packing: &Packing, weights: &Joined<'_>, packed: &mut [u8]);

    /// [`Magnitudes::of`], on a device that can do it faster.
    fn magnitudes(&self, weights: &Joined<'_>) -> Magnitudes {
        Magnitudes::of(weights)
    }

    /// Undoes [`Self::pack`] for some rows, apart from their global scale.
    fn unpack(&self, packing: &Packing, packed: &[u8], rows: Range<usize>) -> Matrix<'static>;

    /// Whether two products, which differ only in the magnitudes of their weights, are computed alike.
    fn same_arithmetic(&self, one: &Matmul, other: &Matmul) -> bool {
        one == other
    }

    /// Without one, weights go through the host.
    fn converter(&self) -> Option<&dyn Converter> {
        None
    }

    fn matmul_kernels(&self) -> &[Box<dyn Kernel<Matmul>>];
    fn attention_kernels(&self) -> &[Box<dyn Kernel<Attention>>];
    fn layer_kernels(&self) -> &[Box<dyn Kernel<Layers>>];
    fn lookup_kernels(&self) -> &[Box<dyn Kernel<Lookup>>];

    fn convolution_kernels(&self) -> &[Box<dyn Kernel<Convolution>>] {
        &[]
    }

    fn delta_kernels(&self) -> &[Box<dyn Kernel<DeltaRule>>] {
        &[]
    }

    fn hadamard_kernels(&self) -> &[Box<dyn Kernel<Hadamard>>] {
        &[]
    }

    /// Those that do all of a fused problem in one launch. What none takes, a plan does with separate ones.
    fn fused_kernels(&self) -> &[Box<dyn Kernel<Fused>>] {
        &[]
    }

    /// Loads the kernel that goes before a [`Matmul::gathered`] product, if the device has one that beats a row-wise function.
    fn column_gather(&self, _problem: &Matmul) -> Result<Option<Box<dyn ColumnGather>>> {
        Ok(None)
    }

    /// Loads a kernel for both parts of this problem, if the device has one.
    fn rotating(&self, _problem: &Rotated) -> Result<Option<Box<dyn Rotating>>> {
        Ok(None)
    }

    /// Compiles several programs side by side, so that loading them afterwards is quick.
    fn compile(&self, _sources: &[Source]) -> Result<()> {
        Ok(())
    }

    /// Starts a recording, on a device that has streams.
    fn capture(&self) -> Result<Box<dyn Capture>> {
        Err(crate::error!(Unsupported, "this device runs each call at once, and records none"))
    }

    /// The size of the last cache, which benchmarks must outrun.
    fn cache_bytes(&self) -> usize;

    /// The serial floor: the longer of the time to read the bytes and the time to do the arithmetic.
    fn floor_micros(&self, work: Work) -> f64;

    /// The microseconds that each of `replays` runs of `calls` takes, after one run to warm up. A device with a
    /// stream records `calls` once and replays the recording, so `calls` may only run plans.
    fn time(&self, replays: usize, calls: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
        calls()?;
        let timed = |_| {
            let start = Instant::now();
            calls().map(|()| start.elapsed().as_secs_f64() * 1e6)
        };
        (0..replays).map(timed).collect()
    }
}
