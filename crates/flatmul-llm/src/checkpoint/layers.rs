//! The tensors that a config implies, with their names and shapes.

use super::Config;
use super::config::{AttentionConfig, BlockConfig, DeltaConfig, Drafting, Experts, Keys, MixerConfig};

/// A product's weights. Its tensors are its path with `.weight`, `.bias` and so on.
#[derive(Clone, Debug)]
pub struct Layer {
    pub path: String,
    /// `[outputs, inputs]`, of one expert if there are several.
    pub shape: [usize; 2],
    pub experts: Option<usize>,
    pub(crate) product: Product,
    pub(super) requires_bias: bool,
    pub(super) role: Role,
    /// The norm whose output it takes.
    pub(super) norm: Option<Vector>,
}

/// What a layer does, as far as the choice of its format goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Embedding,
    Head,
    Query,
    Key,
    Value,
    /// Of a mixer.
    Output,
    Gate,
    Up,
    Down,
    Router,
    Other,
}

/// The place of some layers that share an input, within a block or outside the blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Product {
    Embedding,
    Head,
    MixerInput,
    MixerOutput,
    GateAndUp,
    Down,
    Router,
    ExpertGateAndUp,
    ExpertDown,
    /// The share of the MLP beside the experts.
    SharedGate,
    /// A block's part of the second embedding: the tables and the product that make it, and those that gate it into the block.
    InputTable,
    InputProjection,
    InputGate,
    InputOutput,
    /// What makes a draft head's input of the target's states.
    Join,
    /// What changes the filters around one half of a draft block.
    Filter(usize),
    /// The selector's product, and its codebooks.
    Selector,
    Predecessors,
    Successors,
}

/// A tensor that is no product's, and stays float.
#[derive(Clone, Debug)]
pub struct Vector {
    pub name: String,
    /// As mlx-lm stores it.
    pub shape: Vec<usize>,
    pub(crate) purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    /// The norm before one half of a block, and the one after it.
    Before(usize),
    After(usize),
    QueryNorm,
    KeyNorm,
    LastNorm,
    Sinks,
    /// The convolution's weights.
    Taps,
    /// The logarithms of the delta rule's rates of decay, the biases of its time steps, and the norm of its heads.
    Rates,
    StepBiases,
    DeltaNorm,
    /// The norms before the router and before the experts, those after the MLP beside them and after them, and their factors.
    RouterNorm,
    ExpertNorm,
    SharedOutputNorm,
    ExpertOutputNorm,
    ExpertFactors,
    /// The norm on the way of the second embedding.
    InputNorm,
    BlockFactor,
    /// A draft head's norms of the target's states, and of the embedding.
    StateNorm,
    EmbeddingNorm,
    /// The fixed part of the filters around one half of a draft block.
    Filter(usize),
}

/// The tensors of one block, or those outside the blocks.
#[derive(Default)]
pub struct Group {
    pub vectors: Vec<Vector>,
    /// Those in one list share their input.
    pub products: Vec<Vec<Layer>>,
}

impl Layer {
    /// How many weights it has, in all its experts.
    pub(super) fn weights(&self) -> u64 {
        self.shape.into_iter().chain(self.experts).fold(1, |count, size| count.saturating_mul(size as u64))
    }

    /// Whether its rows are looked up, and never multiplied by.
    pub(crate) fn is_table(&self) -> bool {
        self.role == Role::Embedding
    }
}

impl Purpose {
    /// Whether it is a norm that the config's [`Gains`](super::config::Gains) apply to.
    pub(super) fn has_gains(self) -> bool {
        use Purpose::*;
        matches!(self, Before(_) | After(_) | QueryNorm | KeyNorm | LastNorm | StateNorm | EmbeddingNorm)
    }
}

/// Collects a [`Group`]. Each name is given as mlx-lm spells it and then as GGUF does.
struct Lister<'c> {
    config: &'c Config,
    /// What the names start with.
    start: String,
    group: Group,
}

impl<'c> Lister<'c> {
    fn new(config: &'c Config, block: Option<usize>) -> Self {
        let (prefix, body) = (config.names.prefix, config.names.body);
        let start = match (block, config.names.gguf) {
            (None, None) => format!("{prefix}{body}"),
            (Some(block), None) => format!("{prefix}{body}layers.{block}."),
            (None, Some(0)) => String::new(),
            (None, Some(first)) => format!("blk.{first}.nextn."),
            (Some(block), Some(first)) => format!("blk.{}.", first + block),
        };
        Self { config, start, group: Group::default() }
    }

    fn name(&self, names: [&str; 2]) -> String {
        format!("{}{}", self.start, names[usize::from(self.config.names.gguf.is_some())])
    }

    fn vector(&mut self, purpose: Purpose, names: [&str; 2], shape: &[usize]) -> Vector {
        self.group.vectors.push(Vector { name: self.name(names), shape: shape.to_vec(), purpose });
        self.group.vectors[self.group.vectors.len() - 1].clone()
    }

    fn norm(&mut self, purpose: Purpose, paths: [&str; 2], size: usize) -> Vector {
        self.vector(
            purpose,
            paths.map(|path| format!("{path}.weight")).each_ref().map(String::as_str),
            &[size],
        )
    }

    /// Adds a layer, beside the last one if that is of the same product.
    fn layer(&mut self, (product, role): (Product, Role), paths: [&str; 2], shape: [usize; 2]) -> &mut Layer {
        let layer = Layer {
            path: self.name(paths),
            shape,
            experts: None,
            product,
            requires_bias: false,
            role,
            norm: None,
        };
        let products = &mut self.group.products;
        if products.last().is_none_or(|last| last[0].product != product) {
            products.push(Vec::new());
        }
        let siblings = products.last_mut().expect("there is one");
        siblings.push(layer);
        siblings.last_mut().expect("there is one")
    }

    fn attention(&mut self, attention: &AttentionConfig, norm: &Vector) {
        let (&AttentionConfig { heads, head_size, biases, .. }, hidden) = (attention, self.config.hidden);
        if attention.head_norms {
            self.norm(Purpose::QueryNorm, ["self_attn.q_norm", "attn_q_norm"], head_size);
        }
        if attention.head_norms && !matches!(attention.keys, Keys::Borrowed(_)) {
            self.norm(Purpose::KeyNorm, ["self_attn.k_norm", "attn_k_norm"], head_size);
        }
        if attention.has_sinks {
            self.vector(Purpose::Sinks, ["self_attn.sinks", "attn_sinks.weight"], &[heads]);
        }
        let inputs =
            [(Role::Query, "q"), (Role::Key, "k"), (Role::Value, "v")].into_iter().zip(attention.projected());
        for ((role, letter), heads) in inputs.filter(|own| own.1 > 0) {
            let paths = [&*format!("self_attn.{letter}_proj"), &format!("attn_{letter}")];
            let layer = self.layer((Product::MixerInput, role), paths, [heads * head_size, hidden]);
            (layer.requires_bias, layer.norm) = (biases[0], Some(norm.clone()));
        }
        let paths = ["self_attn.o_proj", "attn_output"];
        self.layer((Product::MixerOutput, Role::Output), paths, [hidden, heads * head_size]).requires_bias =
            biases[1];
    }

    fn delta(&mut self, delta: &DeltaConfig, norm: &Vector) {
        let (hidden, heads) = (self.config.hidden, delta.value_heads);
        self.vector(
            Purpose::Taps,
            ["linear_attn.conv1d.weight", "ssm_conv1d.weight"],
            &[delta.channels(), delta.taps, 1],
        );
        self.vector(Purpose::Rates, ["linear_attn.A_log", "ssm_a"], &[heads]);
        self.vector(Purpose::StepBiases, ["linear_attn.dt_bias", "ssm_dt.bias"], &[heads]);
        self.norm(Purpose::DeltaNorm, ["linear_attn.norm", "ssm_norm"], delta.value_size);
        let inputs = [
            ("qkv", "attn_qkv", delta.channels()),
            ("z", "attn_gate", delta.values()),
            ("a", "ssm_alpha", heads),
            ("b", "ssm_beta", heads),
        ];
        for (name, gguf, outputs) in inputs {
            let paths = [&*format!("linear_attn.in_proj_{name}"), gguf];
            self.layer((Product::MixerInput, Role::Other), paths, [outputs, hidden]).norm =
                Some(norm.clone());
        }
        self.layer(
            (Product::MixerOutput, Role::Output),
            ["linear_attn.out_proj", "ssm_out"],
            [hidden, delta.values()],
        );
    }

    /// A gated MLP, or as many as there are `experts`. `place` is its path, and what ends GGUF's names.
    fn mlp(
        &mut self,
        place: [&str; 2],
        width: usize,
        experts: Option<usize>,
        (norm, requires_bias): (&Vector, bool),
    ) {
        let hidden = self.config.hidden;
        let [first, second] = match experts {
            Some(_) => [Product::ExpertGateAndUp, Product::ExpertDown],
            None => [Product::GateAndUp, Product::Down],
        };
        for (name, kind) in
            [("gate", (first, Role::Gate)), ("up", (first, Role::Up)), ("down", (second, Role::Down))]
        {
            let (paths, is_down) = (
                [&*format!("{}.{name}_proj", place[0]), &format!("ffn_{name}{}", place[1])],
                kind.1 == Role::Down,
            );
            let layer = self.layer(kind, paths, if is_down { [hidden, width] } else { [width, hidden] });
            (layer.experts, layer.requires_bias, layer.norm) =
                (experts, requires_bias, (!is_down).then(|| norm.clone()));
        }
    }

    fn experts(&mut self, experts: &Experts, has_shared: bool, norm: &Vector) {
        let (hidden, names) = (self.config.hidden, &self.config.names);
        let [mut router_norm, mut norm] = [norm.clone(), norm.clone()];
        if experts.is_apart {
            router_norm = self.vector(Purpose::RouterNorm, ["router.scale", "ffn_gate_inp.scale"], &[hidden]);
            norm = self.norm(Purpose::ExpertNorm, ["pre_feedforward_layernorm_2", "pre_ffw_norm_2"], hidden);
            self.norm(Purpose::SharedOutputNorm, ["post_feedforward_layernorm_1", "post_ffw_norm_1"], hidden);
            self.norm(Purpose::ExpertOutputNorm, ["post_feedforward_layernorm_2", "post_ffw_norm_2"], hidden);
            self.vector(
                Purpose::ExpertFactors,
                ["router.per_expert_scale", "ffn_down_exps.scale"],
                &[experts.count],
            );
        } else if has_shared {
            self.layer(
                (Product::SharedGate, Role::Router),
                ["mlp.shared_expert_gate", "ffn_gate_inp_shexp"],
                [1, hidden],
            );
        }
        self.mlp([names.experts, "_exps"], experts.width, Some(experts.count), (&norm, experts.has_biases));
        let router = self.layer(
            (Product::Router, Role::Router),
            [names.router, "ffn_gate_inp"],
            [experts.count, hidden],
        );
        (router.requires_bias, router.norm) = (experts.has_biases, Some(router_norm));
    }

    fn block(mut self, block: &BlockConfig) -> Group {
        let (config, hidden) = (self.config, self.config.hidden);
        let first = self.norm(Purpose::Before(0), ["input_layernorm", "attn_norm"], hidden);
        let second = self.norm(Purpose::Before(1), config.names.mlp_norm, hidden);
        match &block.mixer {
            MixerConfig::Attention(attention) => self.attention(attention, &first),
            MixerConfig::Delta(delta) => self.delta(delta, &first),
        }
        if let Some(width) = block.mlp {
            self.mlp(config.names.mlp, width, None, (&second, block.mlp_bias));
        }
        if let Some(experts) = &block.experts {
            self.experts(experts, block.mlp.is_some(), &second);
        }
        if block.norms_outputs {
            self.norm(Purpose::After(0), ["post_attention_layernorm", "post_attention_norm"], hidden);
            self.norm(Purpose::After(1), ["post_feedforward_layernorm", "post_ffw_norm"], hidden);
        }
        if let Some(width) = config.block_inputs {
            self.layer(
                (Product::InputGate, Role::Other),
                ["per_layer_input_gate", "inp_gate"],
                [width, hidden],
            );
            self.layer(
                (Product::InputOutput, Role::Other),
                ["per_layer_projection", "proj"],
                [hidden, width],
            );
            self.norm(Purpose::InputNorm, ["post_per_layer_input_norm", "post_norm"], hidden);
        }
        if block.is_scaled {
            self.vector(Purpose::BlockFactor, ["layer_scalar", "layer_output_scale.weight"], &[1]);
        }
        if let Some(Drafting::Block(drafting)) = &config.drafting
            && let Some([taps, group]) = drafting.filters
        {
            for (half, name) in ["attention_conv", "mlp_conv"].into_iter().enumerate() {
                self.vector(Purpose::Filter(half), [&format!("{name}.base_kernel"); 2], &[2, taps, hidden]);
                let shape = [2 * taps * (hidden / group), hidden];
                self.layer(
                    (Product::Filter(half), Role::Other),
                    [&format!("{name}.kernel_projection"); 2],
                    shape,
                );
            }
        }
        self.group
    }

    /// All outside the blocks, but for the embedding and the head.
    fn outer(mut self) -> Group {
        let Config { hidden, vocabulary, .. } = *self.config;
        self.group.vectors.push(self.config.last_norm());
        if let Some(width) = self.config.block_inputs {
            let all = width * self.config.blocks.len();
            self.layer(
                (Product::InputTable, Role::Embedding),
                ["embed_tokens_per_layer", "per_layer_token_embd"],
                [vocabulary, all],
            );
            self.layer(
                (Product::InputProjection, Role::Other),
                ["per_layer_model_projection", "per_layer_model_proj"],
                [all, hidden],
            );
            self.norm(Purpose::InputNorm, ["per_layer_projection_norm", "per_layer_proj_norm"], width);
        }
        match &self.config.drafting {
            Some(Drafting::Mtp) => {
                self.layer((Product::Join, Role::Other), ["fc", "eh_proj"], [hidden, 2 * hidden]);
                self.norm(Purpose::EmbeddingNorm, ["pre_fc_norm_embedding", "enorm"], hidden);
                self.norm(Purpose::StateNorm, ["pre_fc_norm_hidden", "hnorm"], hidden);
            }
            Some(Drafting::Block(drafting)) => {
                self.layer((Product::Join, Role::Other), ["fc"; 2], [hidden, drafting.taps.len() * hidden]);
                self.norm(Purpose::StateNorm, ["hidden_norm"; 2], hidden);
                if let Some([_, rank]) = drafting.selector {
                    self.layer(
                        (Product::Selector, Role::Other),
                        ["candidate_selector.hidden_projection"; 2],
                        [rank, hidden],
                    );
                    for (product, name) in
                        [(Product::Predecessors, "predecessor"), (Product::Successors, "successor")]
                    {
                        self.layer(
                            (product, Role::Embedding),
                            [&format!("candidate_selector.{name}_codebook"); 2],
                            [vocabulary, rank],
                        );
                    }
                }
            }
            None => {}
        }
        self.group
    }
}

impl Config {
    pub fn embedding(&self) -> Layer {
        let shape = [self.vocabulary, self.hidden];
        Lister::new(self, None)
            .layer((Product::Embedding, Role::Embedding), ["embed_tokens", "token_embd"], shape)
            .clone()
    }

    /// The output layer, whose weights are absent where it is tied.
    pub fn head(&self) -> Layer {
        let path =
            if self.names.gguf.is_some() { "output".into() } else { format!("{}lm_head", self.names.prefix) };
        Layer {
            path,
            product: Product::Head,
            role: Role::Head,
            norm: Some(self.last_norm()),
            ..self.embedding()
        }
    }

    pub fn last_norm(&self) -> Vector {
        let gguf = if self.is_draft_head() { "shared_head_norm" } else { "output_norm" };
        Lister::new(self, None).norm(Purpose::LastNorm, ["norm", gguf], self.hidden)
    }

    pub fn block(&self, index: usize) -> Group {
        Lister::new(self, Some(index)).block(&self.blocks[index])
    }

    /// The tensors outside the blocks, but for the embedding and the head.
    pub(crate) fn outer(&self) -> Group {
        Lister::new(self, None).outer()
    }

    /// Each block's tensors, and then the outer ones.
    pub(super) fn groups(&self) -> impl Iterator<Item = Group> {
        (0..self.blocks.len()).map(|index| self.block(index)).chain([self.outer()])
    }

    /// Every layer, the output layer included even where it is tied.
    pub fn layers(&self) -> impl Iterator<Item = Layer> {
        let ends = (!self.is_draft_head()).then(|| [self.embedding(), self.head()]);
        ends.into_iter().flatten().chain(self.groups().flat_map(|group| group.products).flatten())
    }

    pub fn vectors(&self) -> impl Iterator<Item = Vector> {
        self.groups().flat_map(|group| group.vectors)
    }

    /// Where transformers saves one expert of the layer at `path`, if it saves each alone.
    pub(super) fn path_of_expert(&self, path: &str, expert: usize) -> String {
        let stack = self.names.experts;
        path.replace(
            stack,
            &format!("{}experts.{expert}", if stack.starts_with("mlp.") { "mlp." } else { "" }),
        )
    }

    /// The starts of names that a checkpoint may have, and the model does not use: those of the head that predicts one more token,
    /// and of the keys and values of blocks that borrow theirs.
    pub(super) fn spare_names(&self) -> Vec<String> {
        let mut starts = Vec::new();
        if let Some(mtp) = self.mtp() {
            starts.extend([None, Some(0)].map(|block| Lister::new(&mtp, block).start));
        }
        for (index, block) in self.blocks.iter().enumerate() {
            if block.attention().is_some_and(|own| matches!(own.keys, Keys::Borrowed(_))) {
                let lister = Lister::new(self, Some(index));
                starts.extend(
                    [["self_attn.k_", "attn_k"], ["self_attn.v_", "attn_v"]].map(|names| lister.name(names)),
                );
            }
        }
        starts
    }
}
