//! Scripts that are longer than one argument can be.

use ramet_protocol::agent::Exec;

use crate::Agent;

#[test]
fn a_long_script_runs_with_its_text_arguments_and_environment_unchanged() {
    let agent = Agent::start();
    let content = "é $HOME `id` \\ \"'\n".repeat(50_000);
    let script = format!("cat <<'END'\n{content}END\necho \"$#\"; env | grep -c ^RAMET_SCRIPT");
    for (exec, count) in [(Exec::shell(&script), 0), (Exec::argv(["sh", "-ec", &script, "name", "one"]), 1)] {
        let output = agent.connect().exec(exec).unwrap();
        assert!(
            output.stdout == format!("{content}{count}\n0\n").as_bytes(),
            "{}",
            output.stderr.escape_ascii()
        );
    }
}

#[test]
fn long_code_runs_in_python_and_node() {
    let agent = Agent::start();
    let text = "é".repeat(200_000);
    let python = format!("import sys\ntext = '{text}'\nprint(len(text), sys.argv[1])");
    let node = format!("--eval=const text = '{text}'; console.log(text.length, require('process').argv[1])");
    for argv in [&["python3", "-c", &python, "one"][..], &["node", &node, "--", "one"]] {
        let env = [("PATH".into(), std::env::var("PATH").unwrap())].into();
        let output = agent.connect().exec(Exec { env, ..Exec::argv(argv.iter().copied()) }).unwrap();
        assert_eq!(output.stdout, b"200000 one\n", "{}", output.stderr.escape_ascii());
    }
}

#[test]
fn an_argument_that_is_too_long_and_no_script_is_refused_with_the_limit() {
    let output = Agent::start().connect().exec(Exec::argv(["echo", &"x".repeat(200_000)])).unwrap();
    assert!(output.exit.exit_code == 126 && String::from_utf8(output.stderr).unwrap().contains("128 KiB"));
}
