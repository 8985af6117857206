//! The chat templates that a GGUF file may give by name. llama.cpp's converter does so for Mistral's own checkpoints.

/// The template for what the runner sends: perhaps a system prompt, and then one message of the user.
pub fn named(name: &str) -> Option<String> {
    let (start, system, user) = match name {
        "chatml" => (
            "",
            "<|im_start|>system\n@<|im_end|>\n",
            "<|im_start|>user\n@<|im_end|>\n<|im_start|>assistant\n",
        ),
        "mistral-v1" => (" [INST] ", "@\n\n", "@ [/INST]"),
        "mistral-v3" => ("[INST] ", "@\n\n", "@[/INST]"),
        "mistral-v3-tekken" => ("[INST]", "@\n\n", "@[/INST]"),
        "mistral-v7" => ("", "[SYSTEM_PROMPT] @[/SYSTEM_PROMPT]", "[INST] @[/INST]"),
        "mistral-v7-tekken" => ("", "[SYSTEM_PROMPT]@[/SYSTEM_PROMPT]", "[INST]@[/INST]"),
        _ => return None,
    };
    // In the table, `@` stands for the text of the message.
    let body = [
        "{% for message in messages %}{% if message.role == 'system' %}",
        system,
        "{% else %}",
        user,
        "{% endif %}{% endfor %}",
    ];
    Some(start.to_owned() + &body.concat().replace('@', "{{ message.content }}"))
}
