//! The checkpoints of AWQ, GPTQ, auto-round, compressed-tensors, FP8 and ModelOpt.

mod common;

use common::quantized::Sample;
use common::{F32_BOUND, assert_close, assert_same_bits, cpu, load, logits};
use flatmul::{DType, Precision, Stored};
use flatmul_llm::checkpoint::Matrix;
use flatmul_llm::{Checkpoint, LoadOptions, Model};
use safetensors::Dtype;
use serde_json::{Value, json};

/// The layer of the keys.
fn stored(checkpoint: &Checkpoint) -> Stored<'_> {
    match &checkpoint.matrices(&checkpoint.config().block(0).products[0][1]).unwrap()[0] {
        Matrix::Foreign(layer) => layer.read().unwrap(),
        _ => panic!("the layer is not read as another tool's"),
    }
}

#[test]
fn each_layout_has_the_weights_that_its_maker_dequantizes() {
    let (device, x) = (cpu(1), Vec::from_iter((0..256).map(|column| f64::from(column).sin() as f32)));
    for sample in Sample::all() {
        let folder = sample.model(false);
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let (stored, name) = (stored(&checkpoint), &sample.name);
        let product = device.prepare(&stored).unwrap().matmul(&x).unwrap();
        assert_close(&[product], std::slice::from_ref(&sample.product), 1e-6, name);
        assert!(checkpoint.is_quantized(), "{name}");
        assert_eq!(stored.order().is_some(), name.contains("act-order"), "{name}");
        let is_weight_only =
            ["awq", "auto-round", "gptq", "a16", "asym", "ct-nv", "ct-mx", "modelopt-fp8-blocks"];
        assert_eq!(
            checkpoint.remark().is_none(),
            is_weight_only.iter().any(|part| name.contains(part)),
            "{name}"
        );
    }
}

#[test]
fn a_model_gives_the_logits_of_its_dequantized_weights_in_any_batch() {
    let (device, tokens) = (cpu(1), [3, 1, 4, 1, 5, 9]);
    for (name, experts) in [
        ("awq", true),
        ("gptq-4-act-order", false),
        ("gptq-3-act-order", true),
        ("fp8-blocks", false),
        ("modelopt-nvfp4", true),
    ] {
        let run = |sample: &Sample, rows| {
            let checkpoint = Checkpoint::open(sample.model(experts).path()).unwrap();
            logits(&load(&checkpoint, &device, "f32", Precision::Exact), &tokens, rows)
        };
        let (sample, mut floats) = (Sample::named(name), Sample::named(name));
        let checkpoint = Checkpoint::open(sample.model(false).path()).unwrap();
        let dense = stored(&checkpoint).dequantize_to(DType::F32).unwrap();
        floats.tensors =
            [("weight".into(), (Dtype::F32, vec![32, 256], dense.codes().bytes().unwrap().into()))].into();
        floats.settings = Value::Null;
        assert_close(&run(&sample, 6), &run(&floats, 6), F32_BOUND, name);
        assert_same_bits(&run(&sample, 6), &run(&sample, 1), name);
    }
}

fn assert_refused(sample: &Sample, experts: bool, words: &str) {
    let folder = sample.model(experts);
    let loaded =
        Checkpoint::open(folder.path()).and_then(|own| Model::load(&own, &cpu(1), LoadOptions::default()));
    let message =
        format!("{:#}", loaded.err().unwrap_or_else(|| panic!("{} loads, despite {words}", sample.name)));
    assert!(message.contains(words), "{}: {message}", sample.name);
}

#[test]
fn a_missing_tensor_is_named() {
    for sample in Sample::all() {
        let is_needed = |name: &&String| {
            !name.starts_with("input_") && (*name != "g_idx" || sample.name.contains("act-order"))
        };
        for name in sample.tensors.keys().filter(is_needed) {
            let mut damaged = sample.clone();
            damaged.tensors.remove(name);
            assert_refused(&damaged, false, &format!("tensor `{name}` is missing"));
        }
    }
}

#[test]
fn other_variants_and_configs_that_disagree_are_refused_by_name() {
    let weights = "config_groups/group_0/weights";
    for (name, place, value, words) in [
        ("awq", "version", json!("gemv"), "`version` is `gemv`"),
        ("awq", "group_size", json!(64), "in groups of 64, and tensor `qzeros` is [2, 4], not [4, 4]"),
        ("awq", "group_size", json!(16), "16 columns share a scale"),
        ("gptq-4", "bits", json!(8), "integers of 8 bits"),
        ("gptq-4", "bits", json!(5), "5 bits"),
        ("gptq-4", "checkpoint_format", json!("marlin"), "`marlin`"),
        ("gptq-4", "checkpoint_format", json!("gptq_v2"), "the wrong version of GPTQ"),
        ("gptq-v2-8-act-order", "checkpoint_format", json!("gptq"), "the wrong version of GPTQ"),
        ("gptq-4", "rotation", json!("hadamard"), "`rotation` is set"),
        ("auto-round-2", "packing_format", json!("auto_round:fake"), "`auto_round:fake`"),
        ("auto-round-2", "data_type", json!("mx_fp"), "`mx_fp`"),
        ("ct-w4a16", "transform_config", json!({ "config_groups": 1 }), "`transform_config` is set"),
        ("ct-w4a16", "sparsity_config", json!({ "format": "sparse-24-bitmask" }), "`sparsity_config` is set"),
        ("ct-w4a16", "config_groups/group_0/format", json!("marlin-24"), "`marlin-24`"),
        ("ct-w4a16", &format!("{weights}/num_bits"), json!(8), "`weight_shape` has [32, 256]"),
        ("ct-w4a16", &format!("{weights}/actorder"), json!("group"), "`weight_g_idx` is missing"),
        (
            "ct-w4a16-asym",
            &format!("{weights}/symmetric"),
            json!(true),
            "there is a tensor `weight_zero_point`",
        ),
        ("ct-w8a8", &format!("{weights}/strategy"), json!("tensor"), "tensor `weight_scale` is [32, 1]"),
        ("fp8-blocks", "fmt", json!("e5m2"), "`e5m2`"),
        ("fp8-blocks", "weight_block_size", json!([128, 64]), "blocks of 128 x 64"),
        ("modelopt-nvfp4", "quant_algo", json!("NVFP4_AWQ"), "`NVFP4_AWQ`"),
        ("modelopt-nvfp4", "quant_algo", json!("FP8"), "holds U8, not F8_E4M3"),
    ] {
        let mut sample = Sample::named(name);
        *place.split('/').fold(&mut sample.settings, |object, key| &mut object[key]) = value;
        assert_refused(&sample, false, words);
    }
    let mut sample = Sample::named("gptq-4-act-order");
    sample.tensors.get_mut("g_idx").unwrap().2[0] ^= 1;
    assert_refused(&sample, false, "`g_idx` has groups of other sizes");
    let mut sample = Sample::named("awq");
    sample.tensors.get_mut("scales").unwrap().2[..2].fill(0xFF);
    assert_refused(&sample, false, "NaN or infinite");
}
