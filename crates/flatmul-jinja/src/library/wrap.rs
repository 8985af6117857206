//! The filter `wordwrap`, which follows Python's `textwrap`.

use anyhow::{Result, ensure};

use super::{Arguments, Budget, strings};
use crate::value::is_space;

pub fn wrap(text: &str, arguments: Arguments, budget: &Budget) -> Result<String> {
    let [width, cuts_words, line_end, cuts_at_hyphens] =
        arguments.bind(["width", "break_long_words", "wrapstring", "break_on_hyphens"])?;
    let (width, cuts_words, cuts_at_hyphens) =
        (width.size_or(79)?, cuts_words.is_true_or_absent(), cuts_at_hyphens.is_true_or_absent());
    ensure!(width > 0, "the width must be above zero");
    let mut lines = Vec::new();
    for paragraph in strings::lines(text, false) {
        let wrapped = wrap_paragraph(&Vec::from_iter(paragraph.chars()), width, cuts_words, cuts_at_hyphens);
        lines.extend(if wrapped.is_empty() { vec![String::new()] } else { wrapped });
    }
    budget.join(lines, line_end.str()?.unwrap_or("\n"))
}

fn wrap_paragraph(text: &[char], width: usize, cuts_words: bool, cuts_at_hyphens: bool) -> Vec<String> {
    let is_blank = |chunk: &mut &[char]| chunk.iter().copied().all(is_space);
    let (mut lines, mut rest) = (Vec::new(), chunks(text, cuts_at_hyphens));
    rest.reverse();
    while !rest.is_empty() {
        if !lines.is_empty() {
            rest.pop_if(is_blank);
        }
        let (mut line, mut room) = (Vec::new(), width);
        while let Some(chunk) = rest.pop_if(|chunk| chunk.len() <= room) {
            room -= chunk.len();
            line.push(chunk);
        }
        if let Some(long) = rest.pop_if(|chunk| chunk.len() > width && (cuts_words || line.is_empty())) {
            let fitting = &long[..if cuts_words { room } else { long.len() }];
            let hyphen = fitting.iter().rposition(|&character| character == '-').filter(|&place| {
                cuts_words && cuts_at_hyphens && long[..place].iter().any(|&character| character != '-')
            });
            let (start, end) = long.split_at(hyphen.map_or(fitting.len(), |place| place + 1));
            line.push(start);
            rest.extend((!end.is_empty()).then_some(end));
        }
        line.pop_if(is_blank);
        lines.extend((!line.is_empty()).then(|| String::from_iter(line.concat())));
    }
    lines
}

/// The pieces between which a line may end: words, runs of spaces, and the parts of words with hyphens or dashes.
fn chunks(text: &[char], cuts_at_hyphens: bool) -> Vec<&[char]> {
    let at = |place: usize| text.get(place).copied().unwrap_or(' ');
    let is_word = |place| at(place) == '_' || at(place).is_alphanumeric();
    let is_letter = |place| is_word(place) && !at(place).is_numeric();
    let mut is_cut = Vec::from_iter(
        (0..=text.len())
            .map(|place| at(place).is_ascii_whitespace() != at(place.wrapping_sub(1)).is_ascii_whitespace()),
    );
    for place in (1..text.len()).filter(|&place| cuts_at_hyphens && at(place) == '-' && at(place - 1) != '-')
    {
        let end = place + text[place..].iter().take_while(|&&character| character == '-').count();
        // A hyphen needs two letters on each side, with at most another hyphen between the two.
        let has_two = |[near, middle, far]: [usize; 3]| {
            is_letter(near) && (is_letter(middle) || (at(middle) == '-' && is_letter(far)))
        };
        if end == place + 1 {
            is_cut[end] |=
                has_two([1, 2, 3].map(|back| place.wrapping_sub(back))) && has_two([end, end + 1, end + 2]);
        } else if (is_word(place - 1) || "!\"'&.,?".contains(at(place - 1))) && is_word(end) {
            (is_cut[place], is_cut[end]) = (true, true);
        }
    }
    let mut cuts = is_cut[1..].iter();
    text.chunk_by(|_, _| cuts.next() == Some(&false)).collect()
}
