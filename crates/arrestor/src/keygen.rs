//! The keys and tokens of a new deployment.

use arrestor_net::secret::{new_key, new_token};
use arrestor_rules::signing::SigningKeys;

/// Makes new secrets, and returns them as `NAME=value` lines.
pub fn lines() -> String {
    let signing_key = new_key();
    let verify_key = signing_key
        .parse::<SigningKeys>()
        .expect("any 32 bytes are a key")
        .verify_keys();
    let secrets = [
        ("SIGNING_KEY", signing_key),
        ("VERIFY_KEY", verify_key.to_string()),
        ("MASTER_KEY", new_key()),
        ("FLEET_TOKEN", new_token("arf")),
        ("OWNER_TOKEN", new_token("aro")),
    ];
    secrets
        .map(|(name, value)| format!("ARRESTOR_{name}={value}\n"))
        .concat()
}
