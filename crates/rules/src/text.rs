//! Shows text to people safely, and checks the text that they type or paste.

use std::sync::LazyLock;

use regex::Regex;

const NON_JOINER: char = '\u{200c}';
const JOINER: char = '\u{200d}';
const RIGHT_TO_LEFT_MARK: char = '\u{200f}';
const KEYCAP: char = '\u{20e3}';
const TEXT_STYLE: char = '\u{fe0e}';
const EMOJI_STYLE: char = '\u{fe0f}';

/// A caller's text, cut to a length that suits a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// The text with its first letter in upper case, if that is an ASCII letter.
pub fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    let initial = letters.next().map(|letter| letter.to_ascii_uppercase());
    initial.into_iter().chain(letters).collect()
}

/// Writes as a JSON escape each character that could hide or reorder another.
pub fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for (character, is_deceptive) in judged_characters(text) {
        if is_deceptive {
            let mut buffer = [0; 2];
            for unit in character.encode_utf16(&mut buffer).iter() {
                shown += &format!("\\u{unit:04x}");
            }
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Each character of a text, with whether it could mislead a reader.
///
/// An invisible character is harmless where a script or an emoji is spelt with it.
pub fn judged_characters(text: &str) -> impl Iterator<Item = (char, bool)> {
    let mut spelling_end = 0;
    text.char_indices().map(move |(index, character)| {
        if index < spelling_end || !is_invisible(character) {
            return (character, false);
        }
        let (before, rest) = text.split_at(index);
        if let Some(tags) = tags_of_flag(before, rest) {
            spelling_end = index + tags.len();
            return (character, false);
        }
        let after = &rest[character.len_utf8()..];
        (character, !is_spelling(before, character, after))
    })
}

/// Whether an invisible character belongs to the spelling of the text around it.
fn is_spelling(before: &str, invisible: char, after: &str) -> bool {
    let previous = before.chars().next_back();
    let next = after.chars().next();
    match invisible {
        NON_JOINER => previous.is_some_and(is_of_joining_script) && !next.is_some_and(is_latin),
        JOINER if previous.is_some_and(is_of_joining_script) => !next.is_some_and(is_latin),
        JOINER => {
            let before = before.strip_suffix(EMOJI_STYLE).unwrap_or(before);
            before.ends_with(is_emoji) && next.is_some_and(is_emoji)
        }
        EMOJI_STYLE | TEXT_STYLE => previous.is_some_and(is_emoji) || next == Some(KEYCAP),
        // Beside a letter of its own direction, this mark changes nothing.
        RIGHT_TO_LEFT_MARK => {
            previous.is_some_and(is_right_to_left) || next.is_some_and(is_right_to_left)
        }
        _ => false,
    }
}

/// The invisible tags at the start of `rest`, if they complete one of the flags that have some.
fn tags_of_flag(before: &str, rest: &str) -> Option<&'static str> {
    const TAGS: [&str; 3] = [
        "\u{e0067}\u{e0062}\u{e0065}\u{e006e}\u{e0067}\u{e007f}",
        "\u{e0067}\u{e0062}\u{e0073}\u{e0063}\u{e0074}\u{e007f}",
        "\u{e0067}\u{e0062}\u{e0077}\u{e006c}\u{e0073}\u{e007f}",
    ];
    if !before.ends_with('🏴') {
        return None;
    }
    TAGS.into_iter().find(|tags| rest.starts_with(tags))
}

/// Whether this is a letter or a sign of Arabic, Syriac or an Indic script, in which joiners choose
/// a letter's shape.
fn is_of_joining_script(character: char) -> bool {
    let is_in_script = matches!(u32::from(character), 0x620..=0x77f | 0x8a0..=0xdff);
    is_in_script && !character.is_numeric()
}

fn is_latin(character: char) -> bool {
    character.is_ascii_alphanumeric()
}

fn is_right_to_left(character: char) -> bool {
    matches!(u32::from(character), 0x590..=0x8ff) && character.is_alphabetic()
}

fn is_emoji(character: char) -> bool {
    static EMOJI: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"[\p{Extended_Pictographic}\p{Emoji_Modifier}]").expect("the pattern is valid")
    });
    EMOJI.is_match(character.encode_utf8(&mut [0; 4]))
}

/// Whether a character is a control character, shows as nothing, or changes the direction of text.
fn is_invisible(character: char) -> bool {
    character.is_control()
        || matches!(u32::from(character),
            0xad | 0x34f | 0x61c | 0x115f | 0x1160 | 0x17b4 | 0x17b5 | 0x180b..=0x180f
            | 0x200b..=0x200f | 0x2028..=0x202e | 0x2060..=0x206f | 0x3164 | 0xfe00..=0xfe0f
            | 0xfeff | 0xffa0 | 0xfff0..=0xfff8 | 0x1bca0..=0x1bca3 | 0x1d173..=0x1d17a
            | 0xe0000..=0xe0fff)
}

/// Refuses text in a word processor's curly quotes. YAML does not take those for quotes, so they
/// stay in the value, which then matches nothing.
pub(crate) fn check_quotes(text: &str) -> Result<(), String> {
    if text.starts_with(['“', '‘']) && text.ends_with(['”', '’']) {
        return Err(format!("has {}: use plain quotes", visible(text)));
    }
    Ok(())
}

/// Refuses what a word processor or a web page has left in a name.
pub(crate) fn check_pasted(name: &str) -> Result<(), String> {
    if name.contains(|c| "“”‘’„«»、".contains(c) || is_invisible(c)) {
        return Err(format!(
            "has \"{}\": use plain quotes and commas, and no invisible character",
            visible(name)
        ));
    }
    Ok(())
}

/// Refuses a secret that is only a variable's name, which would be a guessable one.
pub(crate) fn check_expanded(what: &str, secret: &str) -> Result<(), String> {
    let variable_name = secret
        .strip_prefix('$')
        .or_else(|| secret.strip_prefix('%')?.strip_suffix('%'));
    let is_name_character = |c: char| matches!(c, 'A'..='Z' | '0'..='9' | '_');
    if secret.contains("${") {
        Err(format!(
            "{what} holds an unexpanded `${{…}}`; only `arrestor apply` expands variables"
        ))
    } else if variable_name.is_some_and(|name| name.chars().all(is_name_character)) {
        Err(format!(
            "{what} is the name of a variable; write `${{NAME}}`, which `arrestor apply` expands"
        ))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scripts_and_emoji_keep_the_invisible_characters_that_they_are_spelt_with() {
        let texts = [
            "می\u{200c}خواهم",
            "क्\u{200d}ष",
            "שלום\u{200f}!",
            "👩\u{200d}💻 ❤\u{fe0f} 1\u{fe0f}\u{20e3} 🏳\u{fe0f}\u{200d}🌈 👩🏽\u{200d}🚀",
            "🏴\u{e0067}\u{e0062}\u{e0077}\u{e006c}\u{e0073}\u{e007f}",
        ];
        for text in texts {
            assert_eq!(visible(text), text);
        }
    }

    #[test]
    fn the_same_characters_are_shown_where_they_could_hide_something() {
        let cases = [
            ("pay\u{200c}pal", r"pay\u200cpal"),
            ("90\u{200d}00", r"90\u200d00"),
            ("1\u{200f} 2", r"1\u200f 2"),
            ("שלום\u{202e}", r"שלום\u202e"),
            ("❤\u{fe0f}\u{fe0f}", "❤\u{fe0f}\\ufe0f"),
            ("م\u{200c}\u{200c}", "م\u{200c}\\u200c"),
            ("🏴\u{e0072}\u{e007f}", r"🏴\udb40\udc72\udb40\udc7f"),
        ];
        for (text, shown) in cases {
            assert_eq!(visible(text), shown);
        }
    }
}
