//! Splits a caller's text into what is shown as it is, and what must be marked as deceptive.

use arrestor_rules::text::judged_characters;

/// Later deceptive characters are still written as their codes, but get no element of their own.
/// That bounds the size of a page.
const MAX_MARKED: usize = 2000;
/// After this many characters a block ends at the next space, and after twice as many in any case.
/// A browser takes minutes to lay out a paragraph of megabytes, but skips blocks that are off screen.
const BLOCK_CHARS: usize = 4000;

pub struct Piece {
    pub text: String,
    /// Whether `text` names invisible characters by their codes.
    pub is_mark: bool,
}

#[derive(Default)]
pub struct Block {
    pub pieces: Vec<Piece>,
    chars: usize,
}

impl Block {
    /// Returns the text to which more of this kind is to be added.
    fn text_for(&mut self, is_mark: bool) -> &mut String {
        if self
            .pieces
            .last()
            .is_none_or(|last| last.is_mark != is_mark)
        {
            let text = String::new();
            self.pieces.push(Piece { text, is_mark });
        }
        &mut self.pieces.last_mut().expect("there is one now").text
    }
}

pub fn blocks(text: &str) -> Vec<Block> {
    let mut blocks = Vec::new();
    let mut block = Block::default();
    let mut marked = 0;
    let mut characters = judged_characters(text).peekable();
    while let Some((character, is_invisible)) = characters.next() {
        let next = characters.peek().map(|(next, _)| *next);
        let is_layout = matches!((character, next), ('\n' | '\t', _) | ('\r', Some('\n')));
        if is_invisible && !is_layout {
            marked += 1;
            let code = format!("[U+{:04X}]", u32::from(character));
            block.text_for(marked <= MAX_MARKED).push_str(&code);
        } else {
            block.text_for(false).push(character);
        }

        block.chars += 1;
        let is_at_space = matches!(character, ' ' | '\n');
        if block.chars >= 2 * BLOCK_CHARS || (block.chars >= BLOCK_CHARS && is_at_space) {
            blocks.push(std::mem::take(&mut block));
        }
    }
    blocks.push(block);
    blocks
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pieces(text: &str) -> Vec<Piece> {
        blocks(text)
            .into_iter()
            .flat_map(|block| block.pieces)
            .collect()
    }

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
        let text = "a\u{200b}".repeat(MAX_MARKED * 3);
        assert_eq!(
            pieces(&text).iter().filter(|it| it.is_mark).count(),
            MAX_MARKED
        );
        assert_eq!(drawn(&text).matches("U+200B").count(), MAX_MARKED * 3);
    }

    #[test]
    fn a_long_text_is_split_into_blocks_and_loses_nothing() {
        for text in ["word ".repeat(BLOCK_CHARS), "é".repeat(5 * BLOCK_CHARS)] {
            assert!(blocks(&text).len() >= 3);
            assert_eq!(drawn(&text), text);
        }
    }
}
