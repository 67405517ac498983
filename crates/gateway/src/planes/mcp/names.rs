//! The names of tools on `/mcp`. Each depends only on its own server and tool, so adding a server changes none.

use arrestor_rules::digest::Digest;

/// What model APIs accept.
const MAX_CHARS: usize = 64;
const SERVER_CHARS: usize = 20;
const TOOL_CHARS: usize = 32;

/// `server__tool`. Where that is too long or could be read in two ways, it is cut and ends in a checksum.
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
    let has_checksum = name
        .rsplit_once("--")
        .is_some_and(|(_, end)| is_checksum(end));
    name.split_once("__")
        .filter(|(_, tool)| !has_checksum && !tool.is_empty())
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
        let (long, cut) = ("x".repeat(42), merged("a__b", "c"));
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
        for (server, tool) in servers
            .iter()
            .flat_map(|server| tools.map(|tool| (*server, tool)))
        {
            let name = merged(server, tool);
            assert!(
                name.chars().count() <= MAX_CHARS && seen.insert(name.clone()),
                "{name}"
            );
            assert!(
                split(&name).map_or(may_be_of(&name, server), |parts| parts == (server, tool)),
                "{name}"
            );
        }
        assert_eq!(merged("a", "b__c"), "a__b__c");
    }
}
