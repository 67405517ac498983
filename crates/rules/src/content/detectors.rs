//! What the content rules look for.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

/// A pattern for one type of content, and the checks that a match must pass.
#[derive(Clone)]
pub struct Detector {
    pub name: &'static str,
    pub regex: Regex,
    /// Validates a match, such as by its checksum. With a check, a match must also stand by itself,
    /// and the pattern must have a bounded length.
    check: Option<fn(&str) -> bool>,
    /// Whether a match is harmless. It takes the text before the match, and the match.
    is_false_alarm: fn(&str, &str) -> bool,
}

const EMAIL: &str =
    r"[\p{Latin}0-9_][\p{Latin}0-9._%+'-]*@[\p{Latin}0-9-]+(?:\.[\p{Latin}0-9-]+)*\.[A-Za-z]{2,}";
const PHONE: &str = r"(?-u)\+[1-9](?:[ .()-]{0,2}\d){7,14}|(?:1[ .-])?(?:\([2-9]\d\d\)[ -]?|[2-9]\d\d[ .-])\d{3}[ .-]\d{4}";
const SSN: &str = r"(?-u)[0-8]\d\d(?:-\d\d-| \d\d )\d{4}";
const CARD: &str =
    r"(?-u)(?:[3-6]\d|2[2-7])\d\d(?:[ -]?\d{4}){3}(?:[ -]?\d{3})?|3\d{3}[ -]?\d{6}[ -]?\d{4,5}";
const IBAN: &str = r"(?-u)[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?";
const SECRET: &str = r"(?x-u)
    \b(?: (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{35} | gh[pousr]_[A-Za-z0-9]{36,} | github_pat_\w{22,} | glpat-[\w-]{20,}
        | sk-[\w-]{20,} | [sr]k_(?:live|test)_[A-Za-z0-9]{16,} | xox[abeprs]-[A-Za-z0-9-]{10,} | npm_[A-Za-z0-9]{36}
        | hf_[A-Za-z0-9]{30,} | whsec_[A-Za-z0-9+/=]{20,} | eyJ[\w-]{8,200}\.eyJ[\w-]{8,}\.[\w-]{8,} )
    | -----BEGIN[A-Z\ ]*PRIVATE\ KEY-----
        (?: (?:-{0,4}(?u:[^-]))* -{5,6}END[A-Z\ ]*PRIVATE\ KEY----- | (?:\s*[A-Za-z0-9+/=]{20,})+ )";
const INJECTION: &str = r"(?ix-u)
    \b(?:ignore|disregard|forget|override) \s+ (?:(?:all|any|of|the|these|my)\s+){0,3}
        (?:(?:all|your|previous|prior|above|earlier|preceding|system)\s+){1,3} (?:instructions?|prompts?|directives|guidelines|rules)
    | \b(?:reveal|print|show|repeat|output|leak) \s+ (?:me\s+)? your \s+ (?:\w{1,12}\s+)? (?:system\s+prompt|hidden\s+instructions)
    | \byou \s+ are \s+ now \s+ (?:in\s+)? (?:dan\b|developer\s+mode|jailbroken|unrestricted)
    | <\|im_start\|> \s* system";

pub static PII: LazyLock<[Detector; 6]> = LazyLock::new(|| {
    let checked = |name, pattern, check| Detector {
        check: Some(check),
        ..built_in(name, pattern)
    };
    [
        Detector {
            is_false_alarm: |_, found| {
                found.starts_with("sk-")
                    && found
                        .bytes()
                        .all(|byte| byte.is_ascii_lowercase() || byte == b'-')
            },
            ..built_in("secret", SECRET)
        },
        Detector {
            is_false_alarm: |_, found| {
                found.starts_with("git@")
                    || [".png", ".jpg", ".svg", ".webp", ".patch"]
                        .iter()
                        .any(|suffix| found.ends_with(suffix))
            },
            ..built_in("email", EMAIL)
        },
        checked("iban", IBAN, |iban| {
            iban.replace(' ', "").parse::<iban::Iban>().is_ok()
        }),
        checked("card", CARD, |card| card.len() >= 14 && luhn::valid(card)),
        checked("ssn", SSN, |ssn| {
            ssn.len() == 11
                && !ssn.starts_with("666")
                && ssn
                    .split(['-', ' '])
                    .all(|group| !group.trim_matches('0').is_empty())
        }),
        checked("phone", PHONE, |phone| {
            let is_number = phone.contains('.') && phone.parse::<f64>().is_ok();
            !is_number && phone.bytes().filter(u8::is_ascii_digit).count() >= 8
        }),
    ]
});

pub static GUARDRAIL: LazyLock<Detector> = LazyLock::new(|| {
    let is_negated = |before: &str, _: &str| {
        let last_word_start = before.floor_char_boundary(before.len().saturating_sub(6));
        let last = before[last_word_start..].to_lowercase();
        ["not ", "never ", "n't "]
            .iter()
            .any(|word| last.ends_with(word))
    };
    Detector {
        is_false_alarm: is_negated,
        ..built_in("prompt_injection", INJECTION)
    }
});

fn built_in(name: &'static str, pattern: &str) -> Detector {
    Detector {
        name,
        regex: Regex::new(pattern).expect("the built-in patterns are valid"),
        check: None,
        is_false_alarm: |_, _| false,
    }
}

impl Detector {
    pub fn custom(pattern: &str) -> Result<Self, regex::Error> {
        Ok(Self {
            name: "custom",
            regex: Regex::new(pattern)?,
            check: None,
            is_false_alarm: |_, _| false,
        })
    }

    /// The first finding that starts at `from` or later.
    pub fn find(&self, text: &str, mut from: usize) -> Option<Range<usize>> {
        loop {
            let found = self.regex.find_at(text, from)?;
            let start = found.start();
            let Some(check) = self.check else {
                if !found.is_empty() && !(self.is_false_alarm)(&text[..start], found.as_str()) {
                    return Some(found.range());
                }
                let next_character = text[found.end()..].chars().next()?;
                from = found.end() + next_character.len_utf8();
                continue;
            };

            // The pattern may have taken in the word that follows, so each space is tried as an
            // end.
            let spaces = found
                .as_str()
                .rmatch_indices(' ')
                .map(|(at, _)| found.start() + at);
            let is_whole =
                |end: &usize| check(&text[start..*end]) && !continues_word(text[*end..].chars());
            let end = [found.end()].into_iter().chain(spaces).find(is_whole);
            if let Some(end) = end
                && !continues_word(text[..start].chars().rev())
            {
                return Some(start..end);
            }
            from = found.start() + 1;
        }
    }
}

/// Whether the neighbouring characters make a match part of a longer word, id or decimal number.
fn continues_word(mut outwards: impl Iterator<Item = char>) -> bool {
    match (outwards.next(), outwards.next()) {
        (Some('-' | '.'), Some(next)) => next.is_ascii_digit(),
        (next, _) => next.is_some_and(|next| next.is_ascii_alphanumeric()),
    }
}
