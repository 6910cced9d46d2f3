// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tests the flame graph's script in headless Chromium.

use crate::support::*;
use serde_json::{Value, json};

/// JavaScript functions for the steps of a test. They click and type as a user does, and measure
/// what is on the screen.
const DRIVER: &str = r##"
const nodes = [...document.querySelectorAll("#frames g")];
const find = (name) => nodes.find((node) => node.firstChild.textContent.startsWith(name + " ("));
const size = (node) => node.children[1].getBoundingClientRect();
const share = (name) => Math.round((100 * size(find(name)).width) / size(nodes[0]).width);
function click(name) {
  const { left, top, width } = size(find(name));
  const hit = document.elementFromPoint(left + width / 2, top + 8);
  hit.dispatchEvent(new MouseEvent("click", { bubbles: true }));
}
function type(text) {
  const input = document.getElementById("search");
  input.value = text;
  input.dispatchEvent(new Event("input"));
  return [document.getElementById("matched").textContent, document.querySelectorAll(".match").length];
}
const press = (key) => dispatchEvent(new KeyboardEvent("keydown", { key }));
"##;

/// Opens `svg` in the browser, runs the JavaScript `steps` in it, and returns their result.
fn in_browser(recording: &Recording, svg: &str, steps: &str) -> Value {
    let script = format!(
        "<script><![CDATA[ addEventListener('load', () => {{ {DRIVER}\n\
         const result = JSON.stringify((() => {{ {steps} }})());\n\
         document.documentElement.dataset.result = new TextEncoder().encode(result).join(); }});\
         ]]></script></svg>"
    );
    let page = recording.beside("test.svg");
    std::fs::write(
        &page,
        svg.trim_end().strip_suffix("</svg>").unwrap().to_owned() + &script,
    )
    .unwrap();
    let mut chromium = recording.command(
        "chromium",
        &["--headless", "--disable-gpu", "--disable-quic"],
    );
    chromium.args([
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]);
    chromium.args(["--disable-sync", "--dump-dom"]);
    chromium.arg(format!(
        "--user-data-dir={}",
        recording.beside("chromium").display()
    ));
    // Chromium's sandbox refuses to start as root.
    chromium.args(
        rustix::process::geteuid()
            .is_root()
            .then_some("--no-sandbox"),
    );
    let dom = output(chromium.arg(page));
    let (_, result) = dom.split_once("data-result=\"").expect(&dom);
    let bytes = result
        .split('"')
        .next()
        .unwrap()
        .split(',')
        .map(|byte| byte.parse().unwrap());
    serde_json::from_slice(&bytes.collect::<Vec<u8>>()).unwrap()
}

#[test]
fn it_zooms_and_searches() {
    let recording = typical().save();
    let svg = recording.run(&["export", "--format", "flamegraph"]);
    let steps = "const shares = () => ['main', 'parse', 'walk', 'visit'].map(share);
        const seen = [shares()];
        click('walk');
        seen.push(shares(), type('WALK'), type('/^(hash|write)$/'), type('/(/')[0]);
        press('Escape');
        return [...seen, shares(), document.querySelectorAll('.match').length];";
    let whole = [95, 50, 35, 20];
    assert_eq!(
        in_browser(&recording, &svg, steps),
        json!([
            whole,
            [100, 0, 100, 57],
            ["Matched: 35.0%", 3],
            ["Matched: 85.0%", 4],
            "Not a regexp",
            whole,
            0
        ])
    );
}

#[test]
fn awkward_names_stay_text() {
    let (recording, expected) = awkward();
    let svg = recording.run(&["export", "--format", "flamegraph"]);
    let steps = "return [document.documentElement.id, type('[u8; 2]')[1],
        nodes.map((node) => node.firstChild.textContent)];";
    let seen = in_browser(&recording, &svg, steps);
    assert_eq!([&seen[0], &seen[1]], [&json!(""), &json!(1)]);
    let tips = seen[2].as_array().unwrap();
    assert_eq!(tips.len(), expected.len() + 2);
    for (name, [_, total]) in expected {
        let start = format!("{name} ({total} samples, ");
        assert!(
            tips.iter().any(|tip| text(tip).starts_with(&start)),
            "{start}"
        );
    }
}
