//! The server side of the PMI-1.1 wire protocol, as MPICH's Hydra speaks it and Flux RFC 13 specifies it.
//!
//! A request is one line of `key=value` pairs, and gets one such line in reply.

use std::collections::{HashMap, HashSet};

use crate::Cause;

// Hydra's limits, each of which counts a closing NUL.
const MAX_NAME: usize = 256;
const MAX_KEY: usize = 64;
const MAX_VALUE: usize = 1024;

/// Lines to send, each to its rank.
pub type Replies = Vec<(usize, String)>;

/// The key-value space and the barrier of one job.
pub struct Server {
    name: String,
    n_ranks: usize,
    values: HashMap<String, String>,
    in_barrier: Vec<usize>,
    /// The ranks between `init` and `finalize`.
    in_session: HashSet<usize>,
    exited: Vec<usize>,
}

impl Server {
    /// A server for a job whose ranks fill its nodes in order.
    pub fn new(job_id: &str, ranks_per_node: &[usize]) -> Self {
        let mut mapping = String::from("(vector");
        let mut node = 0;
        for run in ranks_per_node.chunk_by(|a, b| a == b) {
            mapping += &format!(",({node},{},{})", run.len(), run[0]);
            node += run.len();
        }
        Self {
            name: format!("kvs_{job_id}"),
            n_ranks: ranks_per_node.iter().sum(),
            values: HashMap::from([("PMI_process_mapping".into(), mapping + ")")]),
            in_barrier: Vec::new(),
            in_session: HashSet::new(),
            exited: Vec::new(),
        }
    }

    /// Answers a request, or gives the cause for which it ends the job.
    pub fn handle(&mut self, rank: usize, request: &str) -> Result<Replies, Cause> {
        // A value may hold spaces, so it runs to the end of the line.
        let (pairs, value) = request.split_once(" value=").map_or((request, None), |(pairs, it)| (pairs, Some(it)));
        let field = |name| pairs.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let reply = match field("cmd").or(field("mcmd")).unwrap_or_default() {
            "init" if field("pmi_version") == Some("1") => {
                self.in_session.insert(rank);
                "response_to_init pmi_version=1 pmi_subversion=1 rc=0".into()
            }
            "init" => "response_to_init pmi_version=1 pmi_subversion=1 rc=-1".into(),
            "get_maxes" => format!("maxes rc=0 kvsname_max={MAX_NAME} keylen_max={MAX_KEY} vallen_max={MAX_VALUE}"),
            "get_appnum" => "appnum rc=0 appnum=0".into(),
            "get_universe_size" => format!("universe_size rc=0 size={}", self.n_ranks),
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname={}", self.name),
            "put" => match (field("key"), value) {
                (Some(key), Some(value)) if key.len() <= MAX_KEY && value.len() <= MAX_VALUE => {
                    self.values.insert(key.into(), value.into());
                    "put_result rc=0 msg=success".into()
                }
                _ => "put_result rc=-1 msg=key_or_value_missing_or_too_long".into(),
            },
            "get" => match field("key").and_then(|key| self.values.get(key)) {
                Some(value) => format!("get_result rc=0 msg=success value={value}"),
                None => "get_result rc=-1 msg=key_not_found value=unknown".into(),
            },
            "barrier_in" => return Ok(self.enter_barrier(rank)),
            "finalize" => {
                self.in_session.remove(&rank);
                "finalize_ack rc=0".into()
            }
            "abort" => {
                let code = field("exitcode").and_then(|code| code.parse::<i32>().ok());
                return Err(Cause::Aborted(code.map_or(1, |code| code as u8).max(1)));
            }
            other => {
                let message = format!("the launcher does not serve the PMI-1 command \"{other:.40}\"");
                return Err(Cause::Error { status: 1, message });
            }
        };
        Ok(vec![(rank, format!("cmd={reply}\n"))])
    }

    fn enter_barrier(&mut self, rank: usize) -> Replies {
        if !self.in_barrier.contains(&rank) {
            self.in_barrier.push(rank);
        }
        if self.in_barrier.len() < self.n_ranks {
            return Vec::new();
        }
        self.in_barrier.drain(..).map(|rank| (rank, "cmd=barrier_out rc=0\n".into())).collect()
    }

    /// Notes that a rank has exited with status 0. That is a failure if others may go on to wait for it in MPI.
    pub fn exit(&mut self, rank: usize) -> Result<(), Cause> {
        self.exited.push(rank);
        if self.in_session.contains(&rank) && self.exited.len() < self.n_ranks {
            Err(Cause::Unfinalized)
        } else {
            Ok(())
        }
    }

    /// A rank that has exited and so keeps others in the barrier for ever.
    pub fn deserter(&self) -> Option<usize> {
        self.exited.iter().copied().find(|rank| !self.in_barrier.is_empty() && !self.in_barrier.contains(rank))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn ask(server: &mut Server, request: &str) -> String {
        server.handle(0, request).unwrap().remove(0).1
    }

    #[test]
    fn the_process_mapping_is_that_of_the_specification() {
        for (nodes, mapping) in [(&[2, 2][..], "(vector,(0,2,2))"), (&[2, 2, 4, 4], "(vector,(0,2,2),(2,2,4))")] {
            let reply = ask(&mut Server::new("j", nodes), "cmd=get kvsname=kvs_j key=PMI_process_mapping");
            assert_eq!(reply, format!("cmd=get_result rc=0 msg=success value={mapping}\n"));
        }
    }

    #[test]
    fn a_barrier_opens_when_every_rank_is_in_and_can_be_used_again() {
        let mut server = Server::new("j", &[3]);
        for _ in 0..2 {
            for rank in [2, 2, 0] {
                assert_eq!(server.handle(rank, "cmd=barrier_in"), Ok(vec![]));
            }
            let released: Vec<_> = server.handle(1, "cmd=barrier_in").unwrap().into_iter().map(|it| it.0).collect();
            assert_eq!(released, [2, 0, 1]);
        }
        server.exit(1).unwrap();
        assert_eq!(server.deserter(), None);
        server.handle(0, "cmd=barrier_in").unwrap();
        assert_eq!(server.deserter(), Some(1));
    }

    #[test]
    fn what_cannot_be_served_is_refused() {
        let mut server = Server::new("j", &[1]);
        assert!(ask(&mut server, "cmd=init pmi_version=2 pmi_subversion=0").contains("rc=-1"));
        assert!(ask(&mut server, &format!("cmd=put key=k value={}", "x".repeat(1025))).contains("rc=-1"));
        assert!(ask(&mut server, "cmd=get key=k").contains("rc=-1"));
        assert!(server.handle(0, "mcmd=spawn").unwrap_err().to_string().contains("\"spawn\""));
        assert_eq!(server.handle(0, "cmd=abort exitcode=7"), Err(Cause::Aborted(7)));
        assert_eq!(server.handle(0, "cmd=abort exitcode=256"), Err(Cause::Aborted(1)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_value_comes_back_as_it_was_put(key in "[!-<>-~]{1,63}", value in "[ -~]{1,200}", gap in " {1,3}") {
            let mut server = Server::new("j", &[1]);
            ask(&mut server, &format!("key={key}{gap}cmd=put{gap}kvsname=kvs_j value={value}"));
            let reply = ask(&mut server, &format!("cmd=get{gap}extra=1 key={key}"));
            prop_assert_eq!(reply, format!("cmd=get_result rc=0 msg=success value={value}\n"));
        }

        #[test]
        fn any_request_gets_one_line_or_ends_the_job(request in "(cmd=(put|get|init|abort) )?(key=|value=| |\\PC){0,12}") {
            for (_, reply) in Server::new("j", &[1]).handle(0, &request).unwrap_or_default() {
                prop_assert!(reply.starts_with("cmd=") && reply.find('\n') == Some(reply.len() - 1));
            }
        }
    }
}
