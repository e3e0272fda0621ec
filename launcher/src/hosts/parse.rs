//! One line of a hostfile: `[user@]host[:slots][,...] [key=value]... [# comment]`.

use std::collections::HashSet;
use std::net::Ipv6Addr;

use super::{Host, MAX_LOCAL_RANKS, range};

/// Passes each host of a line to `add`.
pub fn line(line: &str, add: &mut dyn FnMut(Host) -> Result<(), String>) -> Result<(), String> {
    let line = tighten(line.split('#').next().unwrap_or_default());
    let mut words = line.split(' ');
    let Some(list) = words.next().filter(|list| !list.is_empty()) else { return Ok(()) };
    let mut settings = Host::default();
    words.try_for_each(|word| set(&mut settings, word))?;

    for entry in range::split_list(list) {
        let mut host = settings.clone();
        let entry = match entry.split_once('@') {
            Some((user, rest)) => once(&mut host.user, "the user", user_name(user)?).map(|()| rest)?,
            None => entry,
        };
        let (names, slots) = names_and_slots(entry)?;
        if let Some(slots) = slots {
            once(&mut host.slots, "the slot count", count(slots)?)?;
        }
        host.slots = host.slots.or(host.gpus.as_ref().map(Vec::len)).or(host.max_slots);
        for name in names {
            host.name = name;
            check(&host)?;
            add(host.clone())?;
        }
    }
    Ok(())
}

/// Refuses settings that contradict each other.
pub fn check(host: &Host) -> Result<(), String> {
    let name = &host.name;
    let mut seen = HashSet::new();
    if let Some(gpu) = host.gpus.iter().flatten().find(|&gpu| !seen.insert(gpu)) {
        return Err(format!("GPU {gpu} of {name} is listed twice"));
    }
    match host.slots.zip(host.max_slots) {
        Some((slots, most)) if slots > most => Err(format!("{name} has {slots} slots, but max_slots is {most}")),
        _ => Ok(()),
    }
}

/// Leaves single spaces between words, and none around `=` and `,`.
fn tighten(line: &str) -> String {
    let mut tight = String::new();
    for word in line.split_whitespace() {
        if !tight.is_empty() && !tight.ends_with(['=', ',']) && !word.starts_with(['=', ',']) {
            tight.push(' ');
        }
        tight.push_str(word);
    }
    tight
}

fn set(host: &mut Host, word: &str) -> Result<(), String> {
    let (key, value) =
        word.split_once('=').ok_or_else(|| format!("expected a setting such as slots=4, found {}", quoted(word)))?;
    match key.to_lowercase().replace('-', "_").as_str() {
        "slots" | "count" | "cpu" => once(&mut host.slots, "the slot count", count(value)?),
        "max_slots" | "max_count" | "max_cpu" | "slots_max" | "count_max" | "cpu_max" => {
            once(&mut host.max_slots, "max_slots", count(value)?)
        }
        "port" => {
            let port = value.parse().ok().filter(|&port| port > 0);
            once(&mut host.port, "the port", port.ok_or_else(|| format!("{} is not a port", quoted(value)))?)
        }
        "user" | "username" | "user_name" => once(&mut host.user, "the user", user_name(value)?),
        "gpus" => {
            let gpus = value.split(',').map(|gpu| gpu.parse::<u8>().map(usize::from)).collect::<Result<_, _>>();
            let gpus = gpus.map_err(|_| format!("{} is not a list of GPU numbers such as 0,2", quoted(value)))?;
            once(&mut host.gpus, "gpus", gpus)
        }
        _ => Err(format!("{} is not a setting; there are slots, max_slots, port, user and gpus", quoted(key))),
    }
}

fn once<T>(setting: &mut Option<T>, name: &str, value: T) -> Result<(), String> {
    setting.replace(value).map_or(Ok(()), |_| Err(format!("{name} is given twice")))
}

fn count(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|&count| count <= MAX_LOCAL_RANKS);
    count.ok_or_else(|| format!("{} is not a slot count from 0 to {MAX_LOCAL_RANKS}", quoted(text)))
}

/// A bare IPv6 address has no count: `[2001:db8::1]:4` gives one.
fn names_and_slots(entry: &str) -> Result<(Vec<String>, Option<&str>), String> {
    if is_ipv6(entry) {
        return Ok((vec![entry.into()], None));
    }
    let (pattern, slots) = match entry.rsplit_once(':') {
        Some((pattern, slots)) if !slots.ends_with(']') => (pattern, Some(slots)),
        _ => (entry, None),
    };
    if let Some(address) = pattern.strip_prefix('[').and_then(|it| it.strip_suffix(']')).filter(|it| is_ipv6(it)) {
        return Ok((vec![address.into()], slots));
    }
    let names = range::expand(pattern)?;
    if !names.iter().all(|name| is_plain(name)) {
        return Err(format!(
            "{} is not a host name, which has letters, digits, `.`, `_` and inner `-`, in UTF-8 text",
            quoted(pattern)
        ));
    }
    // A resolver would read a bare number as an address.
    if names.iter().any(|name| name.bytes().all(|byte| byte.is_ascii_digit())) {
        return Err(format!(
            "{} is a number, not a host name; write names in full, as in gpu01,gpu02, or as gpu[01,02]",
            quoted(pattern)
        ));
    }
    Ok((names, slots))
}

fn is_ipv6(text: &str) -> bool {
    let (address, zone) = text.split_once('%').unwrap_or((text, "none"));
    address.parse::<Ipv6Addr>().is_ok() && is_plain(zone)
}

fn user_name(text: &str) -> Result<String, String> {
    if is_plain(text) { Ok(text.into()) } else { Err(format!("{} is not a user name", quoted(text))) }
}

/// Whether a word is neither an option nor shell syntax.
fn is_plain(word: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    !word.is_empty() && !word.starts_with(['-', '.']) && word.bytes().all(is_allowed)
}

/// The start of a word, escaped for a message.
pub fn quoted(word: &str) -> String {
    format!("{:?}", word.chars().take(60).collect::<String>())
}
