//! Boxes the large futures that every call passes through.

use std::pin::Pin;

/// As `Box::pin(make())`, but the box comes first, so that the future can be built inside it.
/// Otherwise some kilobytes are built on the stack and copied, several times for each call.
pub fn in_place<F: Future>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    let place = Box::new_uninit();
    Box::into_pin(Box::write(place, make()))
}
