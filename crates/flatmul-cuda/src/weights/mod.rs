//! Quantizing, dequantizing and preparing weights that are in the GPU's memory. One program serves every format
//! but those that the host expands.

use std::ffi::CStr;
use std::ptr;
use std::sync::{Arc, OnceLock};

use flatmul_core::backend::{Context, Converter, Source};
use flatmul_core::dtype::bytes_of_mut;
use flatmul_core::format::{Block, Code, Container, Offset, Placed, Quantizer, Scale};
use flatmul_core::packing::Magnitudes;
use flatmul_core::{Packing, Result, declare};

use crate::gemm::Layout;
use crate::gemm::layout::Sizes;
use crate::machine::{Function, Grid, Machine};
use crate::settings::{Kinds, NUMBERS, Number, PTX, Settings, Type};

pub const RULES: &str = include_str!("rules.cuh");
static FILES: [&str; 6] =
    [PTX, NUMBERS, RULES, include_str!("stored.cuh"), include_str!("convert.cu"), include_str!("prepare.cu")];

const THREADS: usize = 256;

pub fn source() -> Source {
    Settings::default().declare::<Conversion>().declare::<Preparing>().set("THREADS", THREADS).over(&FILES)
}

declare! {
    #[derive(Clone, Copy)]
    struct Stored {
        codes: usize,
        scales: usize,
        biases: usize,
        block: Block,
        rows: i32,
        columns: i32,
        container: Container,
        /// `Floats` for dense weights.
        code: Number,
        bits: i32,
        zero: i32,
        /// What turns a code's stored bits into an unsigned integer.
        flip: u32,
        /// These six are as in decode.cuh.
        table: [u32; 4],
        sides: i32,
        points: i32,
        in_item: i32,
        group: i32,
        scale: Number,
        /// The type of dense weights, or of scales that are floats.
        floats: Type,
        top: f32,
        factor: f32,
    }
}

impl Stored {
    fn of(
        &Placed { encoding, shape: [rows, columns], addresses: [codes, scales, biases], global }: &Placed,
    ) -> Self {
        let Kinds { code, scale, floats } = Kinds::of(encoding);
        Self {
            codes,
            scales,
            biases,
            block: if encoding.container == Container::Blocks { encoding.block() } else { Block::default() },
            rows: rows as i32,
            columns: columns as i32,
            container: encoding.container,
            code,
            bits: encoding.bits() as i32,
            zero: encoding.zero().into(),
            flip: if encoding.offset == Offset::Middle { encoding.zero().into() } else { 0 },
            table: if let Code::Table(levels) = encoding.code { levels.words() } else { [0; 4] },
            sides: encoding.side_planes() as i32,
            points: (encoding.offset == Offset::Point).into(),
            in_item: encoding.scale.map_or(1, Scale::in_item) as i32,
            group: encoding.group as i32,
            scale,
            floats: Type::of(floats),
            top: encoding.top(),
            factor: global.factor(),
        }
    }
}

declare! {
    struct Conversion {
        stored: Stored,
        dense: usize,
        /// Of the dense weights.
        dtype: Type,
        quantizer: Quantizer,
        boost: f32,
        /// The type to which dequantizing rounds each step.
        step_type: Type,
    }

    struct Preparing {
        stored: Stored,
        packed: usize,
        packed_bytes: usize,
        /// Those of this sibling's global scale, or 0.
        factors: usize,
        /// Two sets of 256 bits: the exponents that weights have, and those of scales that are not zero.
        /// Dense weights may have 0 here, and are then not measured.
        exponents: usize,
        /// The sibling's first row in the layout.
        first: i32,
        sizes: Sizes,
    }
}

impl Preparing {
    /// For the sibling whose rows start at `first` in the layout at `address`.
    fn new(packing: &Packing, sibling: &Placed, first: usize, address: usize, exponents: usize) -> Self {
        let layout = Layout::of(packing);
        Self {
            stored: Stored::of(sibling),
            packed: address,
            packed_bytes: layout.bytes(),
            factors: if packing.encoding.has_global() { address + layout.factor_at(first) } else { 0 },
            exponents,
            first: first as i32,
            sizes: layout.sizes(),
        }
    }
}

pub struct Kernels {
    machine: Arc<dyn Machine>,
    /// `clear` and `prepare`. Finding a function takes longer than launching it.
    enqueued: OnceLock<[Box<dyn Function>; 2]>,
}

impl Kernels {
    pub fn new(machine: Arc<dyn Machine>) -> Self {
        Self { machine, enqueued: OnceLock::new() }
    }

    /// Launches enough threads for `indices`, if there are any.
    ///
    /// # Safety
    /// `parameter` is the kernel's, and names memory that it may use.
    unsafe fn launch<P>(&self, name: &CStr, indices: usize, parameter: &P) -> Result<()> {
        if indices == 0 {
            return Ok(());
        }
        let grid = Grid::covering(indices, THREADS, self.machine.hardware());
        // SAFETY: the caller's condition.
        unsafe { self.machine.function(&source(), name)?.launch(grid, ptr::from_ref(parameter).cast(), None) }
    }

    /// # Safety
    /// As for [`Converter`].
    unsafe fn convert(&self, name: &CStr, stored: &Placed, dense: &Placed) -> Result<()> {
        let conversion = Conversion {
            stored: Stored::of(stored),
            dense: dense.addresses[0],
            dtype: Type::of(dense.encoding.dtype()),
            quantizer: stored.encoding.quantizer(),
            boost: stored.global.boost(),
            step_type: Type::of(stored.encoding.dtype()),
        };
        // SAFETY: the caller's condition.
        unsafe { self.launch(name, (stored.shape[0] * stored.shape[1]).div_ceil(8), &conversion)? };
        self.machine.synchronize()
    }
}

impl Converter for Kernels {
    unsafe fn quantize(&self, dense: &Placed, to: &Placed) -> Result<()> {
        // SAFETY: the caller's conditions are the same.
        unsafe { self.convert(c"quantize", to, dense) }
    }

    unsafe fn dequantize(&self, from: &Placed, dense: &Placed) -> Result<()> {
        // SAFETY: the caller's conditions are the same.
        unsafe { self.convert(c"dequantize", from, dense) }
    }

    unsafe fn prepare(&self, packing: &Packing, siblings: &[Placed], address: usize) -> Result<Magnitudes> {
        let (layout, mut sets, mut first) = (Layout::of(packing), [0u32; 16], 0);
        let exponents = self.machine.allocate(size_of_val(&sets))?;
        for (index, sibling) in siblings.iter().enumerate() {
            let preparing = Preparing::new(packing, sibling, first, address, exponents.address());
            // SAFETY: the caller vouches for all but the exponents, which are ours.
            unsafe {
                self.launch(c"clear", if index == 0 { layout.bytes() / 8 } else { 0 }, &preparing)?;
                self.launch(c"prepare", sibling.shape[0] * packing.columns.div_ceil(8), &preparing)?;
            }
            first += sibling.shape[0];
        }
        // SAFETY: these bytes are ours.
        unsafe { self.machine.read(exponents.address(), bytes_of_mut(&mut sets))? };
        let present = |set: usize| {
            let exponents =
                (0..256).filter(move |&exponent| sets[8 * set + exponent / 32] >> (exponent % 32) & 1 == 1);
            exponents.map(|exponent| (exponent as u32) << 23 | 1)
        };
        let [weights, largest, smallest] =
            [present(0).max(), present(1).max(), present(1).min()].map(|bits| bits.unwrap_or(0));
        Ok(Magnitudes::of_bits(weights, largest, smallest))
    }

    unsafe fn enqueue_prepare(
        &self,
        packing: &Packing,
        from: &Placed,
        address: usize,
        context: Context,
    ) -> Result<()> {
        let [clear, prepare] = match self.enqueued.get() {
            Some(functions) => functions,
            None => {
                let load = |name| self.machine.function(&source(), name);
                let functions = [load(c"clear")?, load(c"prepare")?];
                self.enqueued.get_or_init(|| functions)
            }
        };
        let whole = Preparing::new(packing, from, 0, address, 0);
        // A product loads its weights before it waits for the launch before it. So that launch writes nothing, and only
        // waits for the one that does.
        let fence = Preparing { packed_bytes: 0, ..Preparing::new(packing, from, 0, address, 0) };
        let words = whole.packed_bytes / 4;
        for (function, indices, parameter) in
            [(clear, words / 2, &whole), (prepare, words, &whole), (clear, 1, &fence)]
        {
            let grid = Grid::covering(indices.max(1), THREADS, self.machine.hardware());
            // SAFETY: the parameter is both kernels', and the caller vouches for the memory that it names.
            unsafe { function.launch(grid, ptr::from_ref(parameter).cast(), context.stream)? };
        }
        Ok(())
    }
}
