//! A sealed token opens as it was issued and for its owner, and in no other way.

use arrestor_net::seal::KeyRing;

/// The input is a place, a bit pattern, an owner, a NUL, and what to seal.
pub fn check(input: &[u8]) -> Option<()> {
    let ring = KeyRing::derived_from(["new", "old"], "fuzz");
    assert!(ring.open(b"", input).is_err() && ring.open_text(b"", input).is_err());

    let (&[place, bits], rest) = input.split_first_chunk()?;
    let owner_end = rest.iter().position(|byte| *byte == 0)?;
    let (owner, plain) = rest.split_at(owner_end);
    let token = KeyRing::derived_from(["old"], "fuzz")
        .seal_text(owner, plain)
        .into_bytes();
    assert_eq!(ring.open_text(owner, &token).unwrap(), plain);
    assert!(ring.open_text(rest, &token).is_err());

    let place = usize::from(place) % token.len();
    let mut altered = token.clone();
    altered[place] ^= bits.max(1);
    let truncated = token[..place].to_vec();
    let extended = [token.as_slice(), plain].concat();
    for forgery in [&altered, &truncated, &extended] {
        assert!(ring.open_text(owner, forgery).is_err());
    }
    Some(())
}
