//! The golden vectors, which are built into the program. `vectors/make_vectors.py` describes their files.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use flatmul::{DType, Format, View};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

macro_rules! embed {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/vectors/", $name)))),*]
    };
}

static MANIFEST: &str = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/vectors/manifest.json"));
static FILES: [(&str, &[u8]); 7] = embed!(
    "quantize.safetensors",
    "quantized_matmul.safetensors",
    "attention.safetensors",
    "gguf.safetensors",
    "gather_qmm.safetensors",
    "qqmm.safetensors",
    "extremes.safetensors"
);

#[derive(Deserialize)]
struct Manifest {
    tolerance: HashMap<String, f32>,
    cases: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    name: String,
    op: Operation,
    file: String,
    /// A case without one is compared bit for bit.
    dtype: Option<String>,
    params: Parameters,
    inputs: HashMap<String, String>,
    outputs: HashMap<String, String>,
    #[serde(default)]
    backend_specific: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Quantize,
    QuantizedMatmul,
    Attention,
    GgufDequantize,
    GatherQmm,
    Qqmm,
}

/// MLX's arguments. Each operation has some of them.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Parameters {
    pub mode: String,
    pub bits: u32,
    pub group_size: usize,
    pub transpose: bool,
    pub sorted_indices: bool,
    pub scale: f32,
    pub causal: bool,
    pub window_size: i32,
    /// The name of a GGUF type, its number, and the size of its blocks.
    pub r#type: String,
    pub type_id: u32,
    pub block: usize,
    pub block_bytes: usize,
}

struct Tensor {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: &'static [u8],
}

/// One call of MLX, with its result.
pub struct Vector {
    pub name: String,
    pub operation: Operation,
    pub parameters: Parameters,
    /// The largest error of a product or of attention, relative to the largest expected element.
    pub tolerance: f32,
    /// It has a query that sees no key, on which MLX's own back ends disagree.
    pub backend_specific: bool,
    tensors: HashMap<String, Tensor>,
}

impl Vector {
    pub fn all() -> Result<Vec<Self>> {
        let Manifest { tolerance, cases } = serde_json::from_str(MANIFEST)?;
        let files = FILES.iter().map(|&(name, bytes)| Ok((name, SafeTensors::deserialize(bytes)?)));
        let files = files.collect::<Result<HashMap<_, _>>>()?;
        let vector = |Entry { name, op, file, dtype, params, inputs, outputs, backend_specific }| {
            let tensors = inputs.into_iter().chain(outputs).map(|(role, key)| {
                let tensor = files[&*file].tensor(&key)?;
                Ok((
                    role,
                    Tensor { dtype: tensor.dtype(), shape: tensor.shape().into(), bytes: tensor.data() },
                ))
            });
            let (tensors, tolerance) =
                (tensors.collect::<Result<_>>()?, dtype.map_or(0.0, |dtype| tolerance[&dtype]));
            Ok(Self { name, operation: op, parameters: params, tolerance, backend_specific, tensors })
        };
        cases.into_iter().map(vector).collect()
    }

    pub fn has(&self, role: &str) -> bool {
        self.tensors.contains_key(role)
    }

    /// The input or output of this role.
    pub fn view(&self, role: &str) -> Result<View<'static>> {
        let tensor = self.tensors.get(role).with_context(|| format!("{} has no `{role}`", self.name))?;
        let dtype = match tensor.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::BOOL | Dtype::U8 => DType::U8,
            Dtype::U32 => DType::U32,
            other => bail!("`{role}` of {} is {other}", self.name),
        };
        Ok(View::from_bytes(tensor.bytes, dtype, &tensor.shape)?)
    }

    /// The format of its weights.
    pub fn format(&self) -> Result<Format> {
        let Parameters { mode, bits, group_size, r#type, .. } = &self.parameters;
        Ok(match &**mode {
            "affine" => Format::affine(*bits, *group_size)?,
            "" => r#type.parse()?,
            mode => mode.parse()?,
        })
    }

    /// The f32 of this role, if it has one.
    pub fn scalar(&self, role: &str) -> Result<Option<f32>> {
        self.has(role).then(|| Ok(self.view(role)?.to_vec::<f32>()?[0])).transpose()
    }
}
