//! A message for a Slack incoming webhook.

use serde_json::{Value, json};

use super::notice::Notice;

const MAX_FIELDS_IN_SECTION: usize = 10;

/// Wraps text as `plain_text`, in which Slack reads no mention, link or markup. Everything that an
/// agent may have written goes through here.
fn plain(text: String) -> Value {
    json!({ "type": "plain_text", "text": text, "emoji": false })
}

pub fn message(notice: &Notice) -> Value {
    let mut blocks = vec![json!({ "type": "header", "text": plain(notice.headline()) })];
    let fields: Vec<_> = notice
        .facts()
        .into_iter()
        .map(|(label, text)| plain(format!("{label}: {text}")))
        .collect();
    for fields in fields.chunks(MAX_FIELDS_IN_SECTION) {
        blocks.push(json!({ "type": "section", "fields": fields }));
    }
    if let Some(approve) = notice.text("approveUrl")
        && let Some(deny) = notice.text("denyUrl")
    {
        let links = format!("<{approve}|Review and approve>   <{deny}|Review and deny>");
        let text = json!({ "type": "mrkdwn", "text": links, "verbatim": true });
        blocks.push(json!({ "type": "section", "text": text }));
    }

    // An unfurled link would show the call's arguments to the whole channel.
    json!({
        "text": notice.headline(),
        "mrkdwn": false,
        "blocks": blocks,
        "unfurl_links": false,
        "unfurl_media": false,
    })
}
