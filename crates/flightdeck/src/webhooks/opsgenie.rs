//! A request to Opsgenie's Alert API, which Jira Service Management serves too.

use arrestor_rules::webhook::TEST;
use serde_json::{Value, json};

use super::incident;
use super::notice::{Notice, without_links};

const MAX_MESSAGE_CHARS: usize = 130;
const SOURCE: &str = "Arrestor";

/// Opsgenie reads HTML in an alert, but its text messages show entities as they are written. So the
/// characters of markup are swapped for ones that only look alike.
fn plain(text: &str) -> String {
    let without_tags = without_links(text).replace('<', "‹").replace('>', "›");
    without_tags.replace('&', "＆")
}

/// Returns the URL and the body that open or close the notice's alert. `url` is that of `/v2/alerts`.
pub fn request(notice: &Notice, url: &str) -> (String, Value) {
    let alias = incident::key(notice);
    if incident::is_resolved_by(notice) {
        let (alerts, query) = match url.split_once('?') {
            Some((alerts, query)) => (alerts, format!("&{query}")),
            None => (url, String::new()),
        };
        let alerts = alerts.trim_end_matches('/');
        let close = format!("{alerts}/{alias}/close?identifierType=alias{query}");
        return (
            close,
            json!({ "source": SOURCE, "note": notice.headline() }),
        );
    }

    let mut lines = Vec::new();
    for (label, text) in notice.facts() {
        lines.push(plain(&format!("{label}: {text}")));
    }
    for (text, url) in notice.links() {
        lines.push(format!("{text}: {url}"));
    }
    let alert = json!({
        "message": String::from_iter(notice.headline().chars().take(MAX_MESSAGE_CHARS)),
        "alias": alias,
        "description": lines.join("\n"),
        "details": { "workspace": notice.workspace_id, "event": notice.kind },
        "entity": notice.workspace_id,
        "source": SOURCE,
        "priority": if notice.kind == TEST { "P5" } else { "P2" },
    });
    (url.into(), alert)
}
