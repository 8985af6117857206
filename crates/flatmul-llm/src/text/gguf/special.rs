//! Which tokens of a GGUF file are special, and which end an answer. Files often say too little about that, so
//! llama.cpp also knows tokens by their text, and the same rules hold here.

use anyhow::{Result, ensure};
use tokenizers::AddedToken;
use tokenizers::models::bpe::Vocab;

use crate::gguf::Header;

/// GGUF's types of token.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

/// Each of these ends an answer, though a file names only one or two.
const ENDS: &str = "<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|ifm|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|> \
    <|endoftext|> <|end_of_text|> <end_of_turn> <end_of_utterance> </s> <eos> <turn|> <|tool_response> <EOT> _<EOT> \
    [EOT] [EOS] <｜end▁of▁sentence｜> [e~[";

/// The roles in filling in the middle of a text: the role's name, whether its token ends an answer, and the texts by
/// which that token is found where the file does not name it.
const FILL_ROLES: [(&str, bool, &str); 6] = [
    (
        "fim_pre",
        false,
        "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
    ),
    (
        "fim_suf",
        false,
        "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
    ),
    (
        "fim_mid",
        false,
        "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
    ),
    ("fim_pad", true, "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"),
    ("fim_rep", true, "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    ("fim_sep", true, "<|file_sep|>"),
];

/// These separate the parts of an answer in the harmony format, so they are shown.
const SHOWN: &str = "<|channel|> <|message|> <|start|> <|constrain|>";

/// The id that the file gives to a role such as `bos`. One that is out of range counts as not given.
pub fn id_of(header: &Header, role: &str, tokens: &[String]) -> Result<Option<u32>> {
    let id: Option<i64> = header.get(&format!("tokenizer.ggml.{role}_token_id"))?;
    Ok(id.and_then(|id| u32::try_from(id).ok()).filter(|&id| (id as usize) < tokens.len()))
}

/// The tokens that are picked out of a text before it is cut into words, and those that end an answer.
pub fn read(header: &Header, tokens: &[String], vocabulary: &Vocab) -> Result<(Vec<AddedToken>, Vec<u32>)> {
    let mut kinds = header.list("tokenizer.ggml.token_type")?.unwrap_or(vec![NORMAL; tokens.len()]);
    ensure!(kinds.len() == tokens.len(), "it has {} tokens, and types for {}", tokens.len(), kinds.len());
    let ids = |texts: &'static str| texts.split_whitespace().filter_map(|text| vocabulary.get(text).copied());
    let has = |texts| ids(texts).next().is_some();

    let mut stop = Vec::from_iter(ids(ENDS));
    stop.iter().for_each(|&id| kinds[id as usize] = CONTROL);
    for (role, stops, texts) in FILL_ROLES {
        let id = id_of(header, role, tokens)?
            .or_else(|| ids(texts).next().inspect(|&id| kinds[id as usize] = CONTROL));
        stop.extend(id.filter(|_| stops));
    }
    for role in ["eot", "eom"] {
        stop.extend(id_of(header, role, tokens)?);
    }
    ids(SHOWN).for_each(|id| kinds[id as usize] = USER_DEFINED);
    // Beside these tokens, `<|end|>` ends only a part of an answer, and `</s>` is plain HTML.
    let has_parts = has("<|call|> <|calls|>") && has("<|return|> <|flush|>");
    for (applies, text, kind) in
        [(has_parts, "<|end|>", USER_DEFINED), (has("<|tool_response>"), "</s>", NORMAL)]
    {
        if let Some(id) = ids(text).next().filter(|_| applies) {
            stop.retain(|&other| other != id);
            kinds[id as usize] = kind;
        }
    }

    // Phi-3's special tokens take the spaces after them, which only the model's name tells.
    let name = header.get::<String>("general.name")?.unwrap_or_default().to_lowercase();
    let is_phi = name.contains("phi-3") || name.contains("phi3");
    let added =
        tokens.iter().zip(kinds).filter(|(_, kind)| matches!(*kind, UNKNOWN | CONTROL | USER_DEFINED));
    let added = added.map(|(token, kind)| {
        let takes_spaces = is_phi && !matches!(token.as_str(), "<unk>" | "<s>" | "<|endoftext|>");
        AddedToken::from(token, kind != USER_DEFINED).normalized(false).rstrip(takes_spaces)
    });
    Ok((added.collect(), stop))
}
