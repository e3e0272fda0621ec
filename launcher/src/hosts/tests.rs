use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn parse(text: &str) -> Result<Hosts, String> {
    Hosts::from_text(text, "hosts").map_err(|error| error.to_string())
}

/// The layout as `a:2 b:1`, or the error.
fn lay_out(hosts: &Hosts, demand: Demand) -> String {
    let counts = |layout: Layout| layout.0.into_iter().map(|(host, ranks)| format!("{}:{}", host.name, ranks.len()));
    hosts.lay_out(&demand).map_or_else(|error| error.to_string(), |layout| counts(layout).collect::<Vec<_>>().join(" "))
}

fn filled(text: &str) -> String {
    lay_out(&parse(text).unwrap(), Demand::default())
}

fn ranks(n_ranks: usize) -> Demand {
    Demand { n_ranks: Some(n_ranks), ..Demand::default() }
}

#[test]
fn every_example_reads_as_its_comment_says() {
    let examples: Vec<_> = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../hostfiles")).unwrap().collect();
    assert!(!examples.is_empty());
    for path in examples.into_iter().map(|entry| entry.unwrap().path()) {
        let text = std::fs::read_to_string(&path).unwrap();
        let promised = text.lines().find_map(|line| line.strip_prefix("# Ranks without -n: ")).unwrap();
        assert_eq!(lay_out(&Hosts::from_file(&path).unwrap(), Demand::default()), promised);
    }
}

#[test]
fn each_dialect_is_read() {
    for (text, expected) in [
        ("a slots=2\nb count = 3\nc\tcpu= 1 max-slots =9\nd max_slots=2", "a:2 b:3 c:1 d:2"),
        ("a:2\nb\nc:0", "a:2 b:1"),
        ("a\nb\nA\na\nb", "a:3 b:2"),
        ("gpu[08-10,7]:2,cpu", "gpu08:2 gpu09:2 gpu10:2 gpu7:2 cpu:1"),
        ("r[0-1]n[9-10].lan", "r0n9.lan:1 r0n10.lan:1 r1n9.lan:1 r1n10.lan:1"),
        (
            "2001:db8::1\n[2001:db8::2]:4\n[::3] slots=2\nme@fe80::1%eth0",
            "2001:db8::1:1 2001:db8::2:4 ::3:2 fe80::1%eth0:1",
        ),
        ("a gpus=0, 2\nb gpus=1 slots=3", "a:2 b:3"),
        ("a port=2201\na port=2202", "a:1 a:1"),
    ] {
        assert_eq!(filled(text), expected, "{text}");
    }
    let (user, gpus) = (Some("me".into()), Some(vec![3, 1]));
    let host = Host { name: "a".into(), user, port: Some(22), slots: Some(2), max_slots: Some(4), gpus };
    assert_eq!(parse("me@a slots=2 max_slots=4 port=22 gpus=3,1").unwrap().list, [host]);
}

#[test]
fn a_malformed_line_is_named() {
    for line in [
        "b slots=two",
        "b slots=-1",
        "b slots=",
        "b slots=99999999999999999999",
        "b:2 slots=2",
        "b slots=4 max_slots=2",
        "b slot=2",
        "b c",
        "b 4",
        "b:",
        "b,,c",
        "b01,02",
        "b01,02:4",
        "b port=65536",
        "b gpus=0,0",
        "slots=2",
        "-V",
        "-l@b",
        "b;c",
        "$HOST",
        "b[1-",
        "b[]",
        "b[3-1]",
        "b[0-18446744073709551615]",
        "b[1-999][1-999][1-999]",
    ] {
        let error = parse(&format!("# hosts\r\na\r\n{line}\r\n")).unwrap_err();
        assert!(error.starts_with("hosts, line 3: "), "{line}: {error}");
    }
    assert_eq!(parse("# none\n").unwrap_err(), "hosts: no host is listed");
    assert!(parse("a[1-60000]\nb[1-60000]").unwrap_err().contains("at most 65536 hosts"));
    assert!(Hosts::from_file(Path::new("/dev/zero")).unwrap_err().to_string().contains("at most 16 MiB"));
}

#[test]
fn ranks_fill_slots_in_order_or_share_uncounted_hosts() {
    let over = |n_ranks| Demand { oversubscribe: true, ..ranks(n_ranks) };
    let each = |count, demand| Demand { per_node: Some(vec![count; 2]), ..demand };
    for (text, demand, expected) in [
        ("a:4\nb:4", ranks(5), "a:4 b:1"),
        ("a\nb\nc", ranks(8), "a:3 b:3 c:2"),
        ("a\nb\nc", ranks(2), "a:1 b:1"),
        ("a:2\nb", ranks(4), "-n is 4, but the hosts have 3 slots: add hosts, or --oversubscribe"),
        ("a:2\nb\nc:0", over(6), "a:4 b:2"),
        ("a slots=1 max_slots=2\nb:1", over(6), "a:2 b:4"),
        ("a slots=1 max_slots=2", over(3), "-n is 3, but the hosts' max_slots allow 2"),
        ("a:4\nb:4", each(2, Demand::default()), "a:2 b:2"),
        ("a\nb", each(3, ranks(4)), "a:3 b:1"),
        ("a\nb", each(3, ranks(7)), "-n is 7, but --per-node gives the hosts 6 ranks in all"),
        ("a:4\nb:1", each(2, Demand::default()), "b would run 2 ranks, but has 1 slots: add --oversubscribe"),
        ("a:4\nb:1", each(2, over(4)), "a:2 b:2"),
        ("a", ranks(5000), "a would run 5000 ranks, and a node runs at most 4096"),
    ] {
        assert_eq!(lay_out(&parse(text).unwrap(), demand), expected, "{text}");
    }
}

#[test]
fn an_allocation_gives_the_hosts_and_allows_any_count() {
    let of = |variables: &[(&str, &str)]| {
        Hosts::of_allocation_in(&|name| variables.iter().find(|it| it.0 == name).map(|it| it.1.into())).unwrap()
    };
    let slurm = |tasks| of(&[("SLURM_JOB_NODELIST", "n[1-2],m"), ("SLURM_TASKS_PER_NODE", tasks)]).unwrap();
    assert_eq!(lay_out(&slurm("2(x2),1"), Demand::default()), "n1:2 n2:2 m:1");
    assert_eq!(lay_out(&slurm("1(x3)"), ranks(6)), "n1:2 n2:2 m:2");
    assert_eq!(lay_out(&slurm("4"), Demand::default()), "n1:1 n2:1 m:1");
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "a\na\nb\n").unwrap();
    assert_eq!(lay_out(&of(&[("PBS_NODEFILE", file.path().to_str().unwrap())]).unwrap(), Demand::default()), "a:2 b:1");
    assert_eq!(of(&[]), None);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_dialect_and_the_way_of_saving_change_nothing(
        hosts in prop::collection::vec((1..5usize, 0..4usize, "[ \t]{0,2}", "( #[ -~]{0,9})?"), 1..6),
        start in "\u{feff}?",
        newline in "\n|\r\n|\r|\n\n",
        ends_open: bool,
    ) {
        let mut lines = Vec::new();
        for (index, (slots, dialect, gap, comment)) in hosts.iter().enumerate() {
            let tails = match dialect {
                0 => vec![format!(" {gap}slots{gap}={gap}{slots}")],
                1 => vec![format!("\tcpu={slots}")],
                2 => vec![format!(":{slots}")],
                _ => vec![String::new(); *slots],
            };
            lines.extend(tails.iter().map(|tail| format!("{gap}h{index}{tail}{gap}{comment}")));
        }
        let text = start + &lines.join(&newline) + if ends_open { "" } else { &newline };
        let expected: Vec<_> = hosts.iter().enumerate().map(|(index, host)| format!("h{index}:{}", host.0)).collect();
        prop_assert_eq!(filled(&text), expected.join(" "));
    }

    #[test]
    fn no_text_yields_an_option_or_shell_syntax(text in "(a|1|-|@|:|::|%|,|\\[|\\]|\\[1-2\\]| user=|\\PC){1,6}") {
        for host in parse(&text).iter().flat_map(Hosts::list) {
            for word in host.user.iter().chain([&host.name]) {
                prop_assert!(!word.is_empty() && !word.starts_with('-'));
                prop_assert!(word.chars().all(|it| it.is_ascii_alphanumeric() || "._-:%".contains(it)));
            }
        }
    }

    #[test]
    fn a_layout_holds_each_rank_once(slots in prop::collection::vec(1..5usize, 1..6), n_ranks in 1..40usize) {
        let text: String = slots.iter().enumerate().map(|(index, slots)| format!("h{index}:{slots}\n")).collect();
        let layout = parse(&text).unwrap().lay_out(&Demand { oversubscribe: true, ..ranks(n_ranks) }).unwrap();
        prop_assert!(layout.placement().map(|place| place.rank).eq(0..n_ranks));
        for place in layout.placement() {
 prop_assert_eq!(place.host, format!("h{}", layout.node_of(place.rank)));
}
    }
}
