//! The names of tools on `/mcp`. Each depends only on its own server and tool, so adding a server
//! changes none.

use arrestor_rules::digest::Digest;

/// The longest name that model APIs accept.
const MAX_CHARS: usize = 64;
const SERVER_CHARS: usize = 20;
const TOOL_CHARS: usize = 32;

/// `server__tool`. If that is too long or could be read in two ways, it is cut and gets a checksum.
pub fn merged(server: &str, tool: &str) -> String {
    let plain = format!("{server}__{tool}");
    if plain.chars().count() <= MAX_CHARS && split(&plain) == Some((server, tool)) {
        return plain;
    }
    let checksum = Digest::of_parts(&[server.as_bytes(), tool.as_bytes()]).short() >> 32;
    format!("{server:.SERVER_CHARS$}__{tool:.TOOL_CHARS$}--{checksum:08x}")
}

/// The server and tool of a name without a checksum.
pub fn split(name: &str) -> Option<(&str, &str)> {
    let is_checksum =
        |end: &str| end.len() == 8 && end.bytes().all(|byte| byte.is_ascii_hexdigit());
    if name
        .rsplit_once("--")
        .is_some_and(|(_, end)| is_checksum(end))
    {
        return None;
    }
    name.split_once("__").filter(|(_, tool)| !tool.is_empty())
}

/// Whether a name with a checksum could be one of this server's.
pub fn may_be_of(name: &str, server: &str) -> bool {
    name.starts_with(&format!("{server:.SERVER_CHARS$}__"))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn names_are_short_distinct_and_lead_back() {
        let long = "x".repeat(42);
        let cut = merged("a__b", "c");
        let servers = ["a", "a_", "a__b", &long, &format!("{long}y")];
        let tools = [
            "c",
            "_c",
            "b__c",
            &cut["a__".len()..],
            &"é".repeat(40),
            &"é".repeat(70),
        ];
        let mut seen = HashSet::new();
        for server in servers {
            for tool in tools {
                let name = merged(server, tool);
                assert!(name.chars().count() <= MAX_CHARS, "{name}");
                assert!(seen.insert(name.clone()), "{name}");
                match split(&name) {
                    Some(parts) => assert_eq!(parts, (server, tool)),
                    None => assert!(may_be_of(&name, server), "{name}"),
                }
            }
        }
        assert_eq!(merged("a", "b__c"), "a__b__c");
    }
}
