//! A back end of plain loops that poses as a GPU, and into which one fault can be planted.

use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use flatmul::{Device, DeviceId, Result};
use flatmul_core::DType;
use flatmul_core::backend::{ALIGNMENT, Backend, Context, Kernel, Launch, Memory, Work};
use flatmul_core::dtype::to_floats;
use flatmul_core::packing::Joined;
use flatmul_core::planner::{Accepted, Cost, Declined, require};
use flatmul_core::problem::{Attention, Layers, Lookup, Matmul};
use flatmul_core::{Encoding, Matrix, Packing};
use flatmul_runtime::inspect;

use crate::Fault;
use crate::kernels::Compute;

#[derive(Default)]
pub struct State {
    pub fault: Option<Fault>,
    pub status: AtomicU32,
    /// Whether a kernel has run since the last wait.
    pub busy: AtomicBool,
}

/// A kernel whose tile has `rows` rows.
#[derive(Clone)]
pub struct Loops {
    pub state: Arc<State>,
    pub rows: usize,
    name: String,
}

impl Loops {
    pub fn has(&self, fault: Fault) -> bool {
        self.state.fault == Some(fault)
    }
}

// SAFETY: the faults that are planted in these loops stay within the guards that the harness allocates.
unsafe impl<P: Compute> Kernel<P> for Loops {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn edges(&self, _problem: &P) -> P::Edges {
        P::edges(self)
    }

    fn cost(&self, problem: &P) -> Result<Cost, Declined> {
        require(!(self.has(Fault::KernelAcceptsNothing) && self.rows == 16), "it declines everything")?;
        let rows = problem.bounds()[0];
        let micros = (rows.div_ceil(self.rows) * (self.rows + 4)) as f64 * 1e3;
        Ok(Cost { bytes: 0.0, operations: f64::MAX, fill: 1.0, micros })
    }

    fn scratch_bytes(&self, _problem: &P) -> usize {
        4
    }

    fn load(&self, problem: Accepted<'_, P>) -> Result<Box<dyn Launch<P>>> {
        Ok(Box::new(Loaded(self.clone(), *problem)))
    }
}

struct Loaded<P>(Loops, P);

impl<P: Compute> Launch<P> for Loaded<P> {
    unsafe fn run(&self, operands: &P::Operands, context: Context) -> Result<()> {
        // SAFETY: the conditions are this method's own.
        unsafe { self.1.compute(&self.0, operands, context) };
        self.0.state.busy.store(true, Ordering::Relaxed);
        Ok(())
    }
}

struct Allocation {
    _bytes: Vec<u8>,
    address: usize,
}

// SAFETY: the bytes do not move, and only the drop frees them.
unsafe impl Memory for Allocation {
    fn address(&self) -> usize {
        self.address
    }
}

struct Plain {
    state: Arc<State>,
    matmul: Vec<Box<dyn Kernel<Matmul>>>,
    attention: Vec<Box<dyn Kernel<Attention>>>,
    layers: Vec<Box<dyn Kernel<Layers>>>,
    lookup: Vec<Box<dyn Kernel<Lookup>>>,
}

pub fn open(fault: Option<Fault>) -> Device {
    fn kernels<P: Compute>(state: &Arc<State>, family: &str, tiles: &[usize]) -> Vec<Box<dyn Kernel<P>>> {
        let kernel = |&rows| Loops { state: state.clone(), rows, name: format!("{family}{rows}") };
        tiles.iter().map(|rows| Box::new(kernel(rows)) as _).collect()
    }
    let state = Arc::new(State { fault, ..State::default() });
    let backend = Plain {
        matmul: kernels(&state, "product", &[4, 16]),
        attention: kernels(&state, "attend", &[4, 16]),
        layers: kernels(&state, "rowwise", &[1]),
        lookup: kernels(&state, "gather", &[1]),
        state,
    };
    inspect::device(DeviceId::Cuda(0), Arc::new(backend))
}

/// The prepared layout is a matrix's three planes, and then each row's global factor.
pub fn matrix<'a>(packing: &Packing, mut packed: &'a [u8]) -> (Matrix<'a>, Vec<f32>) {
    let sizes = packing.encoding.plane_bytes(packing.rows, packing.columns);
    let planes = sizes.map(|bytes| packed.split_off(..bytes).unwrap().into());
    let matrix = Matrix::new(packing.encoding, packing.rows, packing.columns, planes).unwrap();
    (
        matrix,
        if packing.encoding.has_global() { to_floats(DType::F32, packed) } else { vec![1.0; packing.rows] },
    )
}

pub fn packed_bytes(&Packing { encoding, rows, columns, .. }: &Packing) -> usize {
    encoding.plane_bytes(rows, columns).iter().sum::<usize>()
        + if encoding.has_global() { 4 * rows } else { 0 }
}

/// The planes of some rows.
fn planes<'a>(encoding: Encoding, rows: Range<usize>, row: impl Fn(usize) -> [&'a [u8]; 3]) -> [Vec<u8>; 3] {
    [0, 1, 2].map(|plane| {
        rows.clone().step_by(encoding.sharers()[plane]).flat_map(|i| row(i)[plane]).copied().collect()
    })
}

// SAFETY: its memory is the host's, and each call ends before it returns.
unsafe impl Backend for Plain {
    fn name(&self) -> String {
        "plain loops".into()
    }

    fn is_host(&self) -> bool {
        false
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let mut bytes = vec![0; bytes + ALIGNMENT];
        let address = bytes.as_mut_ptr().expose_provenance().next_multiple_of(ALIGNMENT);
        Ok(Box::new(Allocation { _bytes: bytes, address }))
    }

    unsafe fn write(&self, address: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller may write these bytes, which lie in host memory.
        unsafe { bytes.as_ptr().copy_to(with_exposed_provenance_mut(address), bytes.len()) };
        self.synchronize()
    }

    unsafe fn read(&self, address: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller may read these bytes, which lie in host memory.
        unsafe { bytes.as_mut_ptr().copy_from(with_exposed_provenance(address), bytes.len()) };
        self.synchronize()
    }

    fn synchronize(&self) -> Result<()> {
        self.state.busy.store(false, Ordering::Relaxed);
        Ok(())
    }

    fn take_status(&self) -> Result<u32> {
        Ok(self.state.status.swap(0, Ordering::Relaxed))
    }

    fn segments(&self, _encoding: Encoding, _rows: usize, _columns: usize) -> usize {
        2
    }

    fn packed_bytes(&self, packing: &Packing) -> usize {
        packed_bytes(packing)
    }

    fn pack(&self, packing: &Packing, weights: &Joined<'_>, packed: &mut [u8]) {
        let bytes = planes(packing.encoding, 0..packing.rows, |row| weights.row(row).unwrap()).concat();
        packed[..bytes.len()].copy_from_slice(&bytes);
        weights.write_factors(&mut packed[bytes.len()..]);
        if self.state.fault == Some(Fault::PackingLosesABit) {
            packed[0] &= !1;
        }
    }

    fn unpack(&self, packing: &Packing, packed: &[u8], rows: Range<usize>) -> Matrix<'static> {
        let whole = matrix(packing, packed).0;
        let planes = planes(packing.encoding, rows.clone(), |row| whole.row(row)).map(Into::into);
        Matrix::new(packing.encoding, rows.len(), packing.columns, planes).unwrap()
    }

    fn matmul_kernels(&self) -> &[Box<dyn Kernel<Matmul>>] {
        &self.matmul
    }

    fn attention_kernels(&self) -> &[Box<dyn Kernel<Attention>>] {
        &self.attention
    }

    fn layer_kernels(&self) -> &[Box<dyn Kernel<Layers>>] {
        &self.layers
    }

    fn lookup_kernels(&self) -> &[Box<dyn Kernel<Lookup>>] {
        &self.lookup
    }

    fn cache_bytes(&self) -> usize {
        0
    }

    fn floor_micros(&self, work: Work) -> f64 {
        work.bytes / 1e4
    }
}
