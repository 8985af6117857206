//! Which of a model's GGUF files is meant.

use std::path::{Component, Path};

use anyhow::{Result, bail};

use crate::files;

/// What is taken among several, as in llama.cpp.
const USUAL: &str = "Q4_K_M";

/// The file among `names` that is `wanted`, by its name or by the tag that its name ends with. With nothing wanted, it is
/// the only one or the usual one, and `None` for a model that has safetensors or no GGUF. Of a split file it is the first part.
pub fn choose<'a>(names: &'a [String], wanted: Option<&str>) -> Result<Option<&'a str>> {
    let is_inside =
        |name: &str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    let first_part = |name: &str| files::parts_of(name).next().unwrap_or_default();
    let models = names.iter().map(String::as_str).filter(|name| name.to_lowercase().ends_with(".gguf"));
    let models = Vec::from_iter(
        models.filter(|name| is_inside(name) && first_part(name) == *name && !name.contains("mmproj")),
    );
    let has_safetensors =
        names.iter().any(|name| name.starts_with("model") && name.ends_with(".safetensors"));
    match (wanted, &models[..]) {
        (None, all) if has_safetensors || all.is_empty() => return Ok(None),
        (None, [only]) => return Ok(Some(only)),
        (Some(_), []) => bail!("there is no GGUF file"),
        _ => (),
    }
    let tag = wanted.unwrap_or(USUAL);
    let has_tag = |name: &str| {
        let stem = &name[..name.len() - ".gguf".len()];
        let stem = stem.rsplit_once("-00001-of-").map_or(stem, |(stem, _)| stem).to_uppercase();
        stem.strip_suffix(&tag.to_uppercase())
            .is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '_', '/']))
    };
    // `UD-Q4_K_M` ends with `Q4_K_M` too, and has the longer name.
    match models
        .iter()
        .filter(|name| **name == first_part(tag) || has_tag(name))
        .min_by_key(|name| (name.len(), **name))
    {
        Some(name) => Ok(Some(name)),
        None => bail!("no GGUF file matches `{tag}`; name one of {}", models.join(", ")),
    }
}

/// Whether `file`, which [`choose`] took for `wanted` among some of a model's files, would be its choice among all.
/// It might not be if the tag is only the end of the file's own, as `Q4_K_M` is of `UD-Q4_K_M`, and `K_M` of both.
pub fn is_surely_meant(file: &str, wanted: &str) -> bool {
    let (name, tag) = (file.to_uppercase(), wanted.to_uppercase());
    let starts_like_a_type =
        ["Q", "IQ", "TQ", "F", "BF", "MXFP", "UD-"].iter().any(|start| tag.starts_with(start));
    tag.ends_with(".GGUF") || starts_like_a_type && !name.contains(&format!("UD-{tag}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_is_chosen_by_name_by_tag_or_by_custom() {
        let choose = |names: &str, wanted| {
            let names = Vec::from_iter(names.split(' ').map(str::to_owned));
            super::choose(&names, wanted)
                .map_or_else(|error| error.to_string(), |name| name.unwrap_or("none").to_owned())
        };
        let many = "m-BF16.gguf m.f16.gguf m-UD-Q4_K_M.gguf m-q4_k_m.gguf Q8_0/m-Q8_0-00002-of-00002.gguf \
                    Q8_0/m-Q8_0-00001-of-00002.gguf ../m-Q5_0.gguf config.json";
        assert_eq!(choose(many, None), "m-q4_k_m.gguf");
        assert_eq!(choose(many, Some("F16")), "m.f16.gguf");
        assert_eq!(choose(many, Some("m-BF16.gguf")), "m-BF16.gguf");
        assert_eq!(choose(many, Some("q8_0")), "Q8_0/m-Q8_0-00001-of-00002.gguf");
        assert!(choose(many, Some("Q5_0")).contains("name one of m-BF16.gguf"));
        assert_eq!(choose("a.gguf mmproj-a.gguf", None), "a.gguf");
        assert_eq!(choose("a.gguf model.safetensors", None), "none");
    }
}
