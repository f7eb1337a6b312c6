//! The check page's HTML. All but the form's two values is put together once.

use bytes::Bytes;

use super::target::Target;
use crate::config::FORM_PLACEHOLDER;

/// Where the form is sent.
pub const FORM_PATH: &str = "/.penstock/pass";

pub const TOKEN_FIELD: &str = "token";
pub const TARGET_FIELD: &str = "to";

const BUILT_IN: &str = include_str!("page.html");
const SCRIPT: &str = include_str!("page.js");

pub struct Page {
    before_token: String,
    before_target: String,
    end: String,
}

impl Page {
    pub fn new(template: Option<&str>) -> Self {
        let template = template.unwrap_or(BUILT_IN);
        let (before, after) = template.split_once(FORM_PLACEHOLDER).unwrap_or((template, ""));
        let script: String = SCRIPT.lines().map(str::trim).filter(|line| !line.starts_with(['/', '*'])).collect();
        Self {
            before_token: format!(
                r#"{before}<form method="post" action="{FORM_PATH}" id="penstock"><input type="hidden" name="{TOKEN_FIELD}" value=""#
            ),
            before_target: format!(r#""><input type="hidden" name="{TARGET_FIELD}" value=""#),
            end: format!(r#""><p role="status"></p><button>Continue</button></form><script>{script}</script>{after}"#),
        }
    }

    pub fn render(&self, token: &str, target: &Target<'_>) -> Bytes {
        // A target has no quote and no angle bracket.
        let target = target.as_str().replace('&', "&amp;");
        [&self.before_token, token, &self.before_target, &target, &self.end].concat().into()
    }
}
