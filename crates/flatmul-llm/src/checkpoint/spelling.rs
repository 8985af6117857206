//! A checkpoint's tensors under the names and in the shapes that mlx-lm gives them, whoever saved it. Nothing is copied.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use flatmul::{DType, RawTensor, View};

use super::Config;
use super::tensors::{Tensor, Tensors};

/// The parts of a model that see or hear. A text needs none.
const TOWERS: [&str; 7] = [
    "visual.",
    "vision_tower.",
    "vision_embedder.",
    "multi_modal_projector.",
    "audio_tower.",
    "embed_audio.",
    "embed_vision.",
];

/// How a stored tensor gives one of ours.
#[derive(Clone, Copy, Default)]
struct Cut {
    /// Its last two axes are exchanged.
    is_transposed: bool,
    /// It is `[.., blocks, 16]` bytes, which are the words of mxfp4's codes.
    is_blocks: bool,
    /// Of the rows of gate and up along its second axis: 0 for the gate, or 1.
    half: Option<usize>,
    /// It is a matrix's only row.
    is_row: bool,
    /// The first of its rows that is ours, and their end.
    rows: Option<[usize; 2]>,
}

pub struct Spelled {
    stored: Arc<dyn Tensors>,
    names: HashMap<String, (String, Cut)>,
    /// Whether the rows of gate and up take turns.
    is_interleaved: bool,
}

impl Spelled {
    pub fn new(stored: Arc<dyn Tensors>, config: &Config) -> Result<Self> {
        let (mut names, is_gguf) = (HashMap::new(), config.names.gguf.is_some());
        for name in stored.names() {
            let ours = if is_gguf { of_gguf(name, config) } else { of_safetensors(name, config) };
            for (ours, cut) in ours {
                if let Some((other, _)) = names.insert(ours.clone(), (name.to_owned(), cut)) {
                    bail!("tensors {name} and {other} both stand for {ours}");
                }
            }
        }
        Ok(Self { names, is_interleaved: config.names.has_interleaved_experts && !is_gguf, stored })
    }

    fn cut<'a>(&self, mut view: View<'a>, cut: Cut) -> Result<View<'a>> {
        let shape = view.shape().to_vec();
        if cut.is_row && shape.len() == 1 {
            view = view.reshape(&[1, shape[0]])?;
        }
        if let Some([first, end]) = cut.rows {
            view = view.narrow(0, first..end)?;
        }
        if cut.is_blocks {
            let (&[experts, rows, blocks, 16], std::borrow::Cow::Borrowed(bytes)) =
                (&shape[..], view.bytes()?)
            else {
                bail!("it is {shape:?}, where blocks of 16 bytes are expected")
            };
            view = View::from_bytes(bytes, DType::U32, &[experts, rows, 4 * blocks])?;
        }
        if cut.is_transposed {
            view = view.transpose(1, 2)?;
        }
        let (Some(half), mut shape) = (cut.half, view.shape().to_vec()) else { return Ok(view) };
        ensure!(
            shape.get(1).is_some_and(|rows| rows % 2 == 0),
            "it is {shape:?}, where each expert has a gate and an up"
        );
        shape[1] /= 2;
        if !self.is_interleaved {
            return Ok(view.narrow(1, half * shape[1]..(half + 1) * shape[1])?);
        }
        let pairs = [&shape[..2], &[2], &shape[2..]].concat();
        Ok(view.reshape(&pairs)?.narrow(2, half..half + 1)?.reshape(&shape)?)
    }
}

/// The names of gate and up, in place of `joined` in `name`.
fn halves(name: &str, joined: &str, each: [String; 2], cut: Cut) -> Vec<(String, Cut)> {
    (0..2).map(|half| (name.replace(joined, &each[half]), Cut { half: Some(half), ..cut })).collect()
}

fn of_gguf(name: &str, config: &Config) -> Vec<(String, Cut)> {
    // Newer files join the layers before a recurrence in pairs.
    if let Some(delta) = config.blocks.iter().find_map(|block| block.delta()) {
        let heads = delta.value_heads;
        for (joined, each, [first, second]) in [
            (".attn_qkv_gate.", [".attn_qkv.", ".attn_gate."], [delta.channels(), delta.values()]),
            (".ssm_beta_alpha.", [".ssm_beta.", ".ssm_alpha."], [heads, heads]),
        ] {
            if name.contains(joined) {
                let parts = each.into_iter().zip([[0, first], [first, first + second]]);
                let cut = |rows| Cut { rows: Some(rows), ..Cut::default() };
                return parts.map(|(own, rows)| (name.replace(joined, own), cut(rows))).collect();
            }
        }
    }
    const JOINED: &str = "ffn_gate_up_exps.weight";
    if name.ends_with(JOINED) {
        return halves(
            name,
            JOINED,
            ["gate", "up"].map(|own| format!("ffn_{own}_exps.weight")),
            Cut::default(),
        );
    }
    vec![(name.to_owned(), Cut { is_row: name.ends_with("ffn_gate_inp_shexp.weight"), ..Cut::default() })]
}

fn of_safetensors(name: &str, config: &Config) -> Vec<(String, Cut)> {
    let names = &config.names;
    let mut name = name.to_owned();
    if !names.prefix.is_empty() || names.body == "mtp." {
        if TOWERS.iter().any(|tower| name.strip_prefix("model.").unwrap_or(&name).starts_with(tower)) {
            return Vec::new();
        }
        let within = name.strip_prefix("model.language_model.").map(|rest| format!("model.{rest}"));
        let within = within.unwrap_or_else(|| name.trim_start_matches("language_model.").to_owned());
        name = match within.trim_start_matches("model.") {
            head if head.starts_with("mtp.") => head.to_owned(),
            _ => format!("{}{within}", names.prefix),
        };
    }
    if name.ends_with("_codebook") {
        name += ".weight";
    }

    // transformers joins the experts of a block in one tensor, and with them gate and up.
    let theirs = if names.experts.starts_with("mlp.") { ".mlp.experts." } else { ".experts." };
    let joined = name.split_once(theirs).and_then(|(block, rest)| {
        let layer = ["gate_up_proj", "down_proj"].into_iter().find(|layer| rest.starts_with(layer))?;
        let (suffix, cut) = match &rest[layer.len()..] {
            "" => ("weight", Cut { is_transposed: names.has_interleaved_experts, ..Cut::default() }),
            "_blocks" => ("weight", Cut { is_blocks: true, ..Cut::default() }),
            "_scales" => ("scales", Cut::default()),
            "_bias" => ("bias", Cut::default()),
            _ => return None,
        };
        Some((format!("{block}.{}.{layer}.{suffix}", names.experts), cut))
    });
    match joined {
        Some((name, cut)) if name.contains("gate_up_proj") => {
            halves(&name, "gate_up", ["gate", "up"].map(String::from), cut)
        }
        joined => vec![joined.unwrap_or((name, Cut::default()))],
    }
}

impl Tensors for Spelled {
    fn names(&self) -> Vec<&str> {
        self.names.keys().map(String::as_str).collect()
    }

    fn get(&self, name: &str) -> Result<Option<Tensor<'_>>> {
        let Some((stored, cut)) = self.names.get(name) else { return Ok(None) };
        let Some(tensor) = self.stored.get(stored)? else { return Ok(None) };
        Ok(Some(Tensor {
            view: self.cut(tensor.view, *cut).with_context(|| format!("tensor {stored}"))?,
            ..tensor
        }))
    }

    fn raw(&self, name: &str) -> Option<RawTensor<'_>> {
        self.stored.raw(&self.names.get(name)?.0)
    }
}
