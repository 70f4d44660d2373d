//! A Chromium with one page, driven through the pipe of its DevTools protocol.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use tempfile::TempDir;

use super::Site;
use crate::support::*;

pub const DESKTOP: u32 = 1200;
pub const PHONE: u32 = 390;

pub struct Browser {
    process: Child,
    replies: BufReader<ChildStdout>,
    session: Option<Json>,
    _profile: TempDir,
}

impl Browser {
    pub fn open(site: &Site) -> Self {
        let (profile, mut command) = (tempfile::tempdir().unwrap(), Command::new("sh"));
        // It reads its commands from descriptor 3, and answers on 4.
        command.args(["-c", r#"exec chromium "$@" 3<&0 4>&1 >/dev/null 2>&1"#, "sh"]);
        command.args(["--headless", "--disable-gpu", "--no-first-run", "--no-proxy-server"]);
        command.args(["--disable-background-networking", "--disable-component-update"]);
        command.args(["--disable-sync", "--remote-debugging-pipe"]);
        command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let replies = BufReader::new(process.stdout.take().unwrap());
        let mut browser = Self { process, replies, session: None, _profile: profile };
        let page = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let page = json!({"targetId": page["targetId"], "flatten": true});
        browser.session = Some(browser.call("Target.attachToTarget", page)["sessionId"].clone());
        browser.resize(DESKTOP);
        browser.call("Page.navigate", json!({"url": format!("http://{}/", site.0)}));
        browser.wait_until("document.getElementById('verdict')");
        browser
    }

    fn call(&mut self, method: &str, parameters: Json) -> Json {
        let mut request = json!({"id": 1, "method": method, "params": parameters});
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        write!(self.process.stdin.as_mut().unwrap(), "{request}\0").unwrap();
        loop {
            let mut message = Vec::new();
            self.replies.read_until(0, &mut message).unwrap();
            assert_eq!(message.pop(), Some(0), "cannot run chromium");
            let message: Json = serde_json::from_slice(&message).unwrap();
            // All others are events.
            if message["id"] == 1 {
                return message["result"].clone();
            }
        }
    }

    pub fn resize(&mut self, width: u32) {
        let screen =
            json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }

    #[track_caller]
    pub fn eval(&mut self, script: &str) -> Json {
        let outcome =
            self.call("Runtime.evaluate", json!({"expression": script, "returnByValue": true}));
        assert_eq!(outcome["exceptionDetails"], Json::Null, "{script}");
        outcome["result"]["value"].clone()
    }

    #[track_caller]
    pub fn wait_until(&mut self, condition: &str) {
        wait_until(condition, || self.eval(&format!("!!({condition})")) == true);
    }

    /// What a reader sees of the first element that matches, with single spaces.
    pub fn text(&mut self, selector: &str) -> String {
        let text = self.eval(&format!("document.querySelector({selector:?})?.innerText"));
        Vec::from_iter(text.as_str().unwrap_or_default().split_whitespace()).join(" ")
    }

    #[track_caller]
    pub fn wait_for_text(&mut self, selector: &str, text: &str) {
        wait_until(text, || self.text(selector).contains(text));
    }

    /// At either width, no text is small or cut off, and nothing must be scrolled sideways.
    #[track_caller]
    pub fn assert_readable(&mut self) {
        let flaws = "[...document.body.querySelectorAll('*')].filter(element => {
            const {width, left, right} = element.getBoundingClientRect();
            const size = parseFloat(getComputedStyle(element).fontSize) * (element.matches('text') ? element.getScreenCTM().a : 1);
            const isCut = element instanceof HTMLElement && element.scrollWidth > element.clientWidth + 1;
            return width > 0 && (size < 13 || left < 0 || right > innerWidth || isCut);
        }).map(element => element.outerHTML.slice(0, 200))";
        for width in [PHONE, DESKTOP] {
            self.resize(width);
            assert_eq!(self.eval(flaws), json!([]), "at {width} px");
        }
    }
}

impl Drop for Browser {
    /// It ends with its pipe, and takes its other processes with it.
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        _ = self.process.wait();
    }
}
