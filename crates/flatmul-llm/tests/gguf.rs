//! GGUF files give the logits of the same weights in a folder, and broken ones are refused by name.

mod common;

use std::collections::BTreeMap;
use std::fs;

use common::bonsai::{self, PQ2_0};
use common::gguf::{Gguf, Tensor};
use common::{F32_BOUND, SEED, assert_close, assert_same_bits, config, cpu, load, logits, tiny, tokens};
use flatmul::Precision;
use flatmul_llm::checkpoint::random;
use flatmul_llm::{Checkpoint, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};

fn opened(bytes: &[u8]) -> anyhow::Result<(Checkpoint, Tokenizer)> {
    let file = tempfile::Builder::new().prefix("mon modèle").suffix(".gguf").tempfile()?;
    fs::write(&file, bytes)?;
    Ok((Checkpoint::open(file.path())?, Tokenizer::open(file.path())?))
}

fn exact_logits(checkpoint: &Checkpoint) -> Vec<Vec<f32>> {
    logits(&load(checkpoint, &cpu(1), "f32", Precision::Exact), &tokens(6), 6)
}

fn file_logits(file: &Gguf) -> Vec<Vec<f32>> {
    exact_logits(&opened(&file.bytes().0).unwrap().0)
}

fn checkpoint(changes: Value) -> Checkpoint {
    random::checkpoint(&config(changes), SEED).unwrap()
}

fn with(mut file: Gguf, settings: Value) -> Gguf {
    file.settings.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    file
}

#[test]
fn llama_turns_neighbours_and_qwen_turns_halves() {
    for (architecture, adjacent) in [("llama", true), ("qwen2", false)] {
        let twin = |adjacent| {
            checkpoint(json!({ "model_type": architecture, "head_dim": 8, "rope_traditional": adjacent }))
        };
        let ours = file_logits(&Gguf::of(architecture, &twin(adjacent)));
        assert_same_bits(&ours, &exact_logits(&twin(adjacent)), architecture);
        assert_ne!(ours[5], exact_logits(&twin(!adjacent))[5]);
    }
}

#[test]
fn head_norms_experts_and_rope_scaling_are_read() {
    let twin = checkpoint(json!({
        "model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64,
        "norm_topk_prob": true, "rope_scaling": { "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256 },
    }));
    let settings = json!({
        "qwen3moe.expert_count": 4, "qwen3moe.expert_used_count": 2, "qwen3moe.expert_feed_forward_length": 64,
        "qwen3moe.expert_shared_feed_forward_length": 0, "qwen3moe.rope.scaling.type": "yarn",
        "qwen3moe.rope.scaling.factor": 4.0, "qwen3moe.rope.scaling.original_context_length": 256,
        "general.alignment": 256,
    });
    assert_same_bits(
        &file_logits(&with(Gguf::of("qwen3moe", &twin), settings)),
        &exact_logits(&twin),
        "experts",
    );

    let twin =
        checkpoint(json!({ "rope_traditional": true, "rope_scaling": { "type": "linear", "factor": 4.0 } }));
    let scaled = with(Gguf::of("llama", &twin), json!({ "llama.rope.scale_linear": 4.0 }));
    let mut divided = Gguf::of("llama", &twin);
    divided.tensors.insert("rope_freqs.weight".into(), Tensor::floats(&[32], [4.0; 32]));
    for (file, case) in [(scaled, "a factor"), (divided, "divisors")] {
        assert_same_bits(&file_logits(&file), &exact_logits(&twin), case);
    }
}

#[test]
fn the_amplitude_of_rope_follows_the_keys_that_llama_cpp_reads() {
    let twin = |amplitude: Option<f64>| {
        let rope = json!({
            "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "attention_factor": amplitude,
        });
        checkpoint(json!({ "model_type": "qwen3", "rope_scaling": rope }))
    };
    let yarn = json!({
        "qwen3.rope.scaling.type": "yarn", "qwen3.rope.scaling.factor": 4.0,
        "qwen3.rope.scaling.original_context_length": 256,
    });
    for (key, value, amplitude) in [
        ("yarn_attn_factor", 0.878, None),
        ("yarn_ext_factor", 0.5, None),
        ("attn_factor", 0.5, Some(0.5 * (1.0 + 0.1 * 4f64.ln()))),
    ] {
        let file = with(Gguf::of("qwen3", &twin(None)), yarn.clone());
        let file = with(file, json!({ format!("qwen3.rope.scaling.{key}"): value }));
        assert_same_bits(&file_logits(&file), &exact_logits(&twin(amplitude)), key);
    }
}

/// tools/compare_conversions.py has kept the form of files that llama.cpp converted. It gave them these weights, and kept the logits of
/// a flatmul that agreed with transformers.
#[test]
fn files_of_the_newer_architectures_keep_their_logits() {
    #[derive(Deserialize)]
    struct Case {
        settings: Value,
        shapes: BTreeMap<String, Vec<usize>>,
        logits: Vec<f32>,
    }

    for line in include_str!("gguf.jsonl").lines() {
        let Case { settings, shapes, logits: kept } = serde_json::from_str(line).unwrap();
        let tensors = shapes.into_iter().enumerate().map(|(number, (name, shape))| {
            let offset = if shape.len() > 1 {
                0.0
            } else if name.ends_with("ssm_a") {
                -1.0
            } else {
                1.0
            };
            let weight = |index| offset + (((index * index + 31 * number) % 1021) as f32 - 510.0) / 4096.0;
            (name, Tensor::floats(&shape, (0..shape.iter().product::<usize>()).map(weight)))
        });
        let (family, file) = (
            settings["general.architecture"].to_string(),
            tempfile::NamedTempFile::with_suffix(".gguf").unwrap(),
        );
        fs::write(&file, Gguf { settings, tensors: tensors.collect() }.bytes().0).unwrap();
        let checkpoint = Checkpoint::open(file.path()).unwrap();
        assert_eq!(checkpoint.mtp().is_ok(), checkpoint.config().is_recurrent(), "{family}");
        let ours = logits(&load(&checkpoint, &cpu(1), "f32", Precision::Exact), &tokens(20), 20);
        assert_close(&[ours[19][..kept.len()].to_vec()], &[kept], 1e-3, &family);
    }
}

#[test]
fn bonsai_has_the_logits_of_its_mlx_files() {
    bonsai::gguf_has_the_logits_of_the_mlx_files(&cpu(1));
}

#[test]
fn rotations_that_do_not_fit_the_model_are_refused_by_name() {
    let cases = [
        ("version", json!(3), "`prism.hadamard.version` is 3"),
        ("transform", json!("fourier"), "`prism.hadamard.transform` is `fourier`"),
        ("sign_mode", json!("seeded"), "`prism.hadamard.sign_mode` is `seeded`"),
        ("seed", json!(1), "`prism.hadamard.seed` is not supported"),
        ("block_size", json!(96), "`prism.hadamard.block_size` is 96"),
        ("sign_values", json!([1, 0]), "other numbers than 1 and -1"),
        ("sign_values", json!([1, -1]), "and there are 2 signs"),
        ("sign_widths", json!([256, 384, 256, 256]), "lacks the 512 inputs of blk."),
        ("weight_names", json!(["blk.9.attn_q.weight"]), "has blk.9.attn_q.weight"),
        ("weight_names", json!(["output.weight"]), "must have every `ssm_out`"),
        (
            "inverse_weight_names",
            json!(["output.weight"]),
            "`prism.hadamard.inverse_weight_names` has output",
        ),
    ];
    let mut file = bonsai::as_gguf(&bonsai::checkpoint(false), PQ2_0);
    let settings = file.settings.clone();
    for (key, value, expected) in cases {
        file.settings = settings.clone();
        file.settings[format!("prism.hadamard.{key}")] = value;
        assert_refused(&file.bytes().0, expected);
    }
}

#[test]
fn a_quantized_embedding_serves_as_the_missing_output_layer() {
    let source = checkpoint(json!({ "tie_word_embeddings": true }));
    let (mut tied, mut twice) = (Gguf::of("llama", &source), Gguf::of("llama", &source));
    for name in ["token_embd.weight", "blk.0.attn_k.weight"] {
        twice.tensors.insert(name.into(), tied.tensors.get_mut(name).unwrap().quantize());
    }
    let head = Gguf::of("llama", &source).tensors.get_mut("token_embd.weight").unwrap().quantize();
    twice.tensors.insert("output.weight".into(), head);
    assert!(!tied.tensors.contains_key("output.weight"));
    assert_close(&file_logits(&tied), &file_logits(&twice), F32_BOUND, "tied");
}

#[test]
fn a_split_file_opens_from_any_part_and_needs_them_all() {
    let (folder, mut first) = (tempfile::tempdir().unwrap(), Gguf::of("llama", &tiny()));
    let expected = file_logits(&first);
    let second = Gguf { settings: json!({ "split.count": 2 }), tensors: first.tensors.split_off("blk.1") };
    let paths = [1, 2].map(|part| folder.path().join(format!("m-0000{part}-of-00002.gguf")));
    fs::write(&paths[0], with(first, json!({ "split.count": 2 })).bytes().0).unwrap();
    let error = format!("{:#}", Checkpoint::open(&paths[0]).err().unwrap());
    assert!(error.contains("m-00002-of-00002.gguf"), "{error}");
    fs::write(&paths[1], second.bytes().0).unwrap();
    for path in &paths {
        assert_same_bits(&exact_logits(&Checkpoint::open(path).unwrap()), &expected, "split");
        Tokenizer::open(path).unwrap();
    }
}

#[test]
fn a_byte_level_tokenizer_follows_its_family() {
    let tokenizer = |settings| opened(&with(Gguf::of("llama", &tiny()), settings).bytes().0).unwrap().1;
    let (qwen, llama) = (tokenizer(json!({})), tokenizer(json!({ "tokenizer.ggml.pre": "llama-bpe" })));
    assert_eq!(qwen.encode_raw("ab ab11<tool><s>").unwrap(), [6, 7, 5, 5, 9, 0]);
    assert_eq!(llama.encode_raw("ab11").unwrap(), [0, 6, 8]);
    assert_eq!(llama.encode_chat(None, "<s>").unwrap(), [0, 10, 11, 12]);
    assert_eq!(
        (qwen.decode(&[0, 6, 7, 9, 1]).unwrap().as_str(), qwen.stop_tokens()),
        ("ab ab<tool>", &[1][..])
    );
}

#[test]
fn sentence_piece_merges_by_score_and_falls_back_on_bytes() {
    let settings = json!({
        "tokenizer.ggml.model": "llama", "tokenizer.ggml.bos_token_id": null, "tokenizer.ggml.padding_token_id": -1,
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁a", "ab"],
        "tokenizer.ggml.token_type": [2, 3, 3, 6, 6, 1, 1, 1, 1, 1],
        "tokenizer.ggml.scores": [0.0, 0.0, 0.0, 0.0, 0.0, -9.0, -9.0, -9.0, -2.0, -1.0],
    });
    let (_, tokenizer) = opened(&with(Gguf::of("llama", &tiny()), settings).bytes().0).unwrap();
    let tokens = tokenizer.encode_raw("ab aé").unwrap();
    assert_eq!(tokens, [1, 5, 9, 8, 3, 4]);
    assert_eq!((tokenizer.decode(&tokens).unwrap().as_str(), tokenizer.stop_tokens()), (" ab aé", &[2][..]));
}

#[test]
fn gemma_4_merges_by_rank_within_lines_and_always_starts_a_text() {
    let settings = json!({
        "tokenizer.ggml.model": "gemma4", "tokenizer.ggml.add_bos_token": false,
        "tokenizer.ggml.tokens": ["<bos>", "<0xC3>", "<0xA9>", "▁", "a", "b", "\n", "▁a", "ab", "b\n"],
        "tokenizer.ggml.token_type": [3, 6, 6, 1, 1, 1, 1, 1, 1, 1],
        "tokenizer.ggml.merges": ["b \n", "▁ a", "a b"],
    });
    let (_, tokenizer) = opened(&with(Gguf::of("llama", &tiny()), settings).bytes().0).unwrap();
    let tokens = tokenizer.encode_raw("ab ab\né").unwrap();
    assert_eq!(tokens, [0, 8, 7, 5, 6, 1, 2]);
    assert_eq!(tokenizer.decode(&tokens).unwrap(), "ab ab\né");
}

fn assert_refused(bytes: &[u8], expected: &str) {
    let message = opened(bytes).err().map_or("no error".to_owned(), |error| format!("{error:#}"));
    assert!(message.contains(expected) && message.contains("mon modèle"), "`{message}` lacks `{expected}`");
}

#[test]
fn settings_that_we_do_not_implement_are_refused_by_name() {
    let cases = [
        ("general.architecture", json!("mamba"), "`mamba`"),
        ("prism.hadamard.block_size", json!(1024), "`prism.hadamard.version` is missing"),
        ("llama.expert_count", json!(8), "`llama.expert_count` is not supported"),
        ("llama.attention.sliding_window", json!(64), "`llama.attention.sliding_window`"),
        ("llama.rope.dimension_count", json!(32), "`llama.rope.dimension_count` is 32"),
        ("llama.rope.scaling.type", json!("longrope"), "`longrope`"),
        ("llama.attention.head_count", json!([4, 2]), "`llama.attention.head_count` is not valid"),
        ("llama.block_count", json!(null), "`llama.block_count` is missing"),
        ("llama.block_count", json!(1), "blk.1.attn_k.weight has no place"),
        ("llama.feed_forward_length", json!(64), "blk.0.ffn_gate.weight is [512, 256]"),
        ("general.alignment", json!(24), "no power of two"),
        ("general.nested", json!([[[[[1]]]]]), "nest deeper"),
        ("split.count", json!(3), "one of 3 parts"),
        ("tokenizer.ggml.pre", json!("gemma4"), "`gemma4`"),
        ("tokenizer.ggml.model", json!("bert"), "`bert`"),
        ("tokenizer.ggml.merges", json!(["Ġab Ġab"]), "gives no token"),
    ];
    for (key, value, expected) in cases {
        assert_refused(&with(Gguf::of("llama", &tiny()), json!({ key: value })).bytes().0, expected);
    }
}

#[test]
fn a_broken_file_is_named() {
    let (whole, header) = Gguf::of("llama", &tiny()).bytes();
    let patched =
        |place: usize, bytes: &[u8]| [&whole[..place], bytes, &whole[place + bytes.len()..]].concat();
    assert_refused(b"", "0 bytes are not a GGUF file");
    assert_refused(b"<!DOCTYPE html>", "not a GGUF file");
    assert_refused(b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer");
    assert_refused(&whole[..header / 2], "the header is cut short");
    assert_refused(&whole[..whole.len() - 1], "it is cut short: tensor token_embd.weight");
    assert_refused(&patched(4, &[1]), "version 1");
    assert_refused(&patched(4, &[0, 0, 0, 3]), "big-endian");
    assert_refused(&patched(8, &[0xFF; 8]), "tensors, and the limit is");
    assert_refused(&patched(24, &[0xFF; 8]), "bytes in a name");
    assert_refused(&patched(header - 8, &[0xFF; 8]), "overflows");
    for (kind, shape, expected) in [
        (40, vec![320, 256], "NVFP4"),
        (42, vec![3200, 256], "blocks of 128"),
        (8, vec![320, 250], "not whole blocks of q8_0"),
        (0, vec![1 << 40, 1 << 40], "overflows"),
        (0, vec![1; 5], "5 axes"),
    ] {
        let mut file = Gguf::of("llama", &tiny());
        file.tensors.insert("output.weight".into(), Tensor { kind, shape, bytes: Vec::new() });
        assert_refused(&file.bytes().0, expected);
    }
}
