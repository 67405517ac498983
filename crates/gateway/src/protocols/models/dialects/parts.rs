//! The order of a streamed answer's parts, for the APIs that number them.
//!
//! Calls are kept back to the end. A text may overtake them, but anything else keeps its place behind
//! them, since providers check the order of thinking and reasoning.

use std::collections::HashMap;

use arrestor_rules::sse::Event;

use crate::protocols::models::tools::{Fate, Found};

#[derive(Default)]
pub struct Parts {
    /// Where each part is, by the provider's key for it.
    places: HashMap<String, Place>,
    withheld: Vec<WithheldPart>,
    /// Whether something is kept back that no text may overtake.
    keeps_order: bool,
    /// The index that the client's next part gets.
    next_index: u64,
}

#[derive(Clone, Copy)]
pub enum Place {
    /// The client has it, under this index.
    Passed(u64),
    /// It is the call with this number.
    Call(usize),
    /// It is at this position among the parts that are kept back.
    Withheld(usize),
}

pub enum WithheldPart {
    Call(usize),
    Other(Vec<Event>),
}

impl Parts {
    pub fn place_of(&self, key: &str) -> Option<Place> {
        self.places.get(key).copied()
    }

    pub fn has_withheld(&self) -> bool {
        !self.withheld.is_empty()
    }

    pub fn begin_call(&mut self, key: String, call_number: usize) {
        self.places.insert(key, Place::Call(call_number));
        self.withheld.push(WithheldPart::Call(call_number));
    }

    /// Gives a known call one more key.
    pub fn point_to_call(&mut self, key: String, call_number: usize) {
        self.places.insert(key, Place::Call(call_number));
    }

    /// `index` is the provider's, which the part keeps while nothing is kept back.
    pub fn begin_other(
        &mut self,
        key: String,
        index: Option<u64>,
        is_text: bool,
        found: &mut Found,
    ) {
        found.count(key.len());
        if !self.has_withheld() {
            self.next_index = index.unwrap_or(self.next_index);
        } else if self.keeps_order || !is_text {
            self.keeps_order = true;
            self.places
                .insert(key, Place::Withheld(self.withheld.len()));
            self.withheld.push(WithheldPart::Other(Vec::new()));
            return;
        }
        let index = self.next_index();
        self.places.insert(key, Place::Passed(index));
    }

    /// From now on no text overtakes the calls.
    pub fn keep_order(&mut self) {
        self.keeps_order = true;
    }

    pub fn withhold(&mut self, position: usize, event: Event) -> Fate {
        if let WithheldPart::Other(events) = &mut self.withheld[position] {
            events.push(event);
        }
        Fate::Withheld
    }

    /// Takes the index for a part that the client gets now.
    pub fn next_index(&mut self) -> u64 {
        let index = self.next_index;
        self.next_index = index.saturating_add(1);
        index
    }

    pub fn take_withheld(&mut self) -> Vec<WithheldPart> {
        std::mem::take(&mut self.withheld)
    }
}
