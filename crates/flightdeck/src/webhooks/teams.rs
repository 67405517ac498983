//! A message for a Microsoft Teams workflow, as an Adaptive Card.

use serde_json::{Value, json};

use super::notice::{Notice, without_links};

/// Teams takes a later version too, and then shows nothing.
const CARD_VERSION: &str = "1.4";

/// Wraps text as a `TextRun`, in which Teams reads no Markdown. It would still work out a
/// `{{DATE(…)}}` there, so the braces are parted.
fn plain(text: &str, weight: &str) -> Value {
    let text = without_links(text)
        .replace("{{", "{ {")
        .replace("{{", "{ {");
    json!({ "type": "TextRun", "text": text, "weight": weight })
}

pub fn message(notice: &Notice) -> Value {
    let mut headline = plain(&notice.headline(), "Bolder");
    headline["size"] = "Medium".into();
    let mut body = vec![json!({ "type": "RichTextBlock", "inlines": [headline] })];
    for (label, text) in notice.facts() {
        let mut inlines = vec![plain(&format!("{label}: "), "Bolder")];
        if !text.is_empty() {
            inlines.push(plain(&text, "Default"));
        }
        body.push(json!({ "type": "RichTextBlock", "spacing": "Small", "inlines": inlines }));
    }

    let button = |(title, url)| json!({ "type": "Action.OpenUrl", "title": title, "url": url });
    let card = json!({
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": CARD_VERSION,
        "body": body,
        "actions": Vec::from_iter(notice.links().into_iter().map(button)),
    });
    json!({
        "type": "message",
        "attachments": [{
            "contentType": "application/vnd.microsoft.card.adaptive",
            "contentUrl": null,
            "content": card,
        }],
    })
}
