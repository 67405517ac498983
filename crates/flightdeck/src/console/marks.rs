//! Splits a caller's text into what is shown as it is, and what must be marked as deceptive.

use std::fmt::Write;

use arrestor_rules::text::judged_characters;

/// Later deceptive characters are still written as their codes, but get no element of their own.
/// That bounds the size of a page.
const MAX_PIECES: usize = 2000;

#[derive(Debug, PartialEq, Eq)]
pub struct Piece {
    pub text: String,
    /// Whether `text` names invisible characters by their codes.
    pub is_mark: bool,
}

pub fn pieces(text: &str) -> Vec<Piece> {
    let mut pieces: Vec<Piece> = Vec::new();
    let mut characters = judged_characters(text).peekable();
    while let Some((character, is_invisible)) = characters.next() {
        let next = characters.peek().map(|(next, _)| *next);
        let is_layout = matches!((character, next), ('\n' | '\t', _) | ('\r', Some('\n')));
        let is_deceptive = is_invisible && !is_layout;

        let is_mark = is_deceptive && pieces.len() < MAX_PIECES;
        if pieces.last().is_none_or(|last| last.is_mark != is_mark) {
            let text = String::new();
            pieces.push(Piece { text, is_mark });
        }
        let piece = pieces.last_mut().expect("one was just added");
        if is_deceptive {
            write!(piece.text, "[U+{:04X}]", u32::from(character)).expect("it is in memory");
        } else {
            piece.text.push(character);
        }
    }
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drawn(text: &str) -> String {
        let draw = |piece: Piece| match piece.is_mark {
            true => format!("<{}>", piece.text),
            false => piece.text,
        };
        pieces(text).into_iter().map(draw).collect()
    }

    #[test]
    fn ordinary_writing_is_not_marked() {
        for text in [
            "שלום עולם",
            "می\u{200c}خواهم",
            "👩\u{200d}💻",
            "Dear Sam,\r\n\tThanks\n",
        ] {
            assert_eq!(drawn(text), text);
        }
    }

    #[test]
    fn characters_that_hide_or_reorder_text_are_marked() {
        assert_eq!(drawn("pay\u{202e}\u{200b}001"), "pay<[U+202E][U+200B]>001");
        assert_eq!(drawn("rm -rf /\rls"), "rm -rf /<[U+000D]>ls");
    }

    #[test]
    fn endless_marks_are_still_spelt_out_but_make_no_more_elements() {
        let text = "a\u{200b}".repeat(MAX_PIECES * 2);
        assert!(pieces(&text).len() <= MAX_PIECES + 1);
        assert_eq!(drawn(&text).matches("U+200B").count(), MAX_PIECES * 2);
    }
}
