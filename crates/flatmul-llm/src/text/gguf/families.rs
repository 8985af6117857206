//! How byte-level tokenizers cut text into words. A file states that by the name of a family alone.

use anyhow::{Result, bail};

pub struct Family {
    /// Each cuts the pieces that the ones before it left.
    pub patterns: Vec<String>,
    /// Whether a word that is a token skips the merges.
    pub whole_words: bool,
    /// Whether a text has a start token, where the file does not say.
    pub starts: bool,
}

const GPT_2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
/// The space or sign that may lead a word.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const SIGNS: &str = r" ?[^\s\p{L}\p{N}]+";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const TRIPLES: &str = r"\p{N}{1,3}";
/// Groups of three digits, counted from the number's end.
const THOUSANDS: &str = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))";
const HAN_AND_KANA: &str = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+";
const DEEPSEEK_ASIAN: &str = r"[\x{0800}-\x{9FA5}\x{AC00}-\x{D7FF}&&\S]+";
const BLOOM: &str = r" ?[^()|\s.,!?…。，、\x{0964}\x{06D4}\x{060C}]+";

impl Family {
    pub fn named(name: &str) -> Result<Self> {
        let starts = matches!(
            name,
            "llama-bpe"
                | "llama3"
                | "llama-v3"
                | "falcon3"
                | "falcon-h1"
                | "midm-2.0"
                | "jina-v5-nano"
                | "lfm2"
                | "tekken"
                | "pixtral"
                | "tekken-num3"
        );
        let whole_words = starts
            || matches!(
                name,
                "minicpm5" | "youtu" | "glm4" | "glm5" | "inkling2" | "granite-embed-multi-97m"
            );
        Ok(Self { patterns: patterns(name)?, whole_words, starts })
    }
}

/// The table follows llama.cpp's `llama-vocab.cpp`. Its regular expressions cannot tell the cases of letters beyond
/// ASCII apart, and for the families that do, these are the models' own.
fn patterns(name: &str) -> Result<Vec<String>> {
    let words = format!(r"{CONTRACTION}|{LEAD}\p{{L}}+");
    let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    let cased = format!("{LEAD}{upper}*{lower}+|{LEAD}{upper}+{lower}*");
    let contracted = format!("(?:{cased}){CONTRACTION}?");
    let like_llama = |words: &str, digits: &str| format!(r"{words}|{digits}|{SIGNS}[\r\n]*|{SPACES}");
    let like_tekken = |words: &str, digits: &str| format!(r"{words}|{digits}|{SIGNS}[\r\n/]*|{SPACES}");
    let deepseek_words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+";
    let list = |patterns: &[&str]| Vec::from_iter(patterns.iter().copied().map(String::from));
    Ok(match name {
        "default" => list(&[r"[\p{P}$+<=>^~|]+", GPT_2, r"\p{N}+", "[0-9]{3}"]),
        "falcon" => list(&[r"[\p{P}$+<=>^~|`]+", GPT_2, "[0-9]{3}"]),
        "gpt-2" | "phi-2" | "gigachat" | "a.x-4.0" | "mellum" | "exaone4" | "mpt" | "olmo" | "jais"
        | "trillion" | "granite-docling" => list(&[GPT_2]),
        "smollm" | "starcoder" | "refact" | "command-r" | "codeshell" | "exaone" | "minerva-7b"
        | "mellum2" => list(&[DIGIT, GPT_2]),
        "bloom" | "poro-chat" | "gpt3-finnish" => list(&[BLOOM]),
        "viking" => list(&[BLOOM, DIGIT]),
        "superbpe" => list(&[r"\p{N}+", "(?=(?:[0-9]{3})+(?![0-9]))"]),
        "zonos3" => list(&[r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"]),

        "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "falcon-h1" | "midm-2.0" | "jina-v5-nano"
        | "lfm2" | "dbrx" | "smaug-bpe" | "chatglm-bpe" | "glm4" | "glm5" => {
            vec![like_llama(&words, TRIPLES)]
        }
        "qwen2" | "deepseek-r1-qwen" | "kormo" | "f2llmv2" | "domyn-edge" | "megrez" | "stablelm2"
        | "hunyuan" | "solar-open" | "grok-2" | "bailingmoe" | "bailingmoe2" | "llada-moe" => {
            vec![like_llama(&words, DIGIT)]
        }
        "qwen35" => {
            vec![format!(
                r"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|{DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
            )]
        }
        "seed-coder" => vec![format!("{words}|{DIGIT}|{SIGNS}|{SPACES}")],
        "ufakzeka" => vec![like_llama(&format!(r"{LEAD}\p{{L}}+"), DIGIT)],
        "minicpm5" => list(&[TRIPLES, &like_llama(&words, r"\p{N}+")]),
        "laguna" => list(&[r"\n+", &like_llama(&words, DIGIT)]),
        "k2-horizon" => {
            vec![like_llama(&format!(r"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}\x{{200C}}\x{{200D}}]+"), TRIPLES)]
        }

        "tekken" | "pixtral" => vec![like_tekken(&cased, DIGIT)],
        "tekken-num3" => vec![like_tekken(&cased, THOUSANDS)],
        "gpt-4o"
        | "llama4"
        | "kanana2"
        | "talkie"
        | "inkling2"
        | "minimax-m2"
        | "granite-embed-multi-97m" => vec![like_tekken(&contracted, TRIPLES)],
        "tiny_aya" | "cohere2moe" => list(&[THOUSANDS, &like_tekken(&contracted, TRIPLES)]),
        "youtu" => {
            let hangul = r"[\x{AC00}-\x{D7A3}\x{3131}-\x{318E}]+";
            let signs = r"[！…“”‘’—：；，\x{3001}-\x{303F}\x{FE30}-\x{FE4F}]+";
            vec![
                format!(r"{hangul}|{signs}|[\x{{3105}}-\x{{312F}}]+|{HAN_AND_KANA}"),
                like_tekken(&contracted, DIGIT),
            ]
        }

        "deepseek-coder" => list(&[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_ASIAN, DIGIT]),
        "deepseek-llm" => {
            // The letters that have a case, but for Georgian's lower case and those for mathematics.
            let letters =
                r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10C7}-\x{10FF}\x{2D00}-\x{2D2D}\x{1D400}-\x{1D7FF}]]+";
            let signs = r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3001}\x{3002}]+";
            list(&[r"[\r\n]", letters, signs, r"\s+$", DEEPSEEK_ASIAN, r"\p{N}+"])
        }
        "deepseek-v3" | "hunyuan-dense" | "joyai-llm" | "hy_v4" => {
            list(&[TRIPLES, HAN_AND_KANA, &format!(r"{deepseek_words}[\r\n]*|{SPACES}")])
        }
        "spark2_5" => {
            list(&[TRIPLES, HAN_AND_KANA, &format!(r"{deepseek_words}|[\r\n]|\s+(?!\S)|\s+"), DIGIT])
        }
        _ => bail!(
            "`tokenizer.ggml.pre` is `{name}`, which is not supported; use the model's safetensors instead"
        ),
    })
}
