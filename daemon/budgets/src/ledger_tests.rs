//! The arithmetic that every account rests on: prices, limits and the grace period.

use ramet_base::config::{Config, Rates};
use ramet_protocol::amount::Money;
use ramet_protocol::api::BudgetKind::{Cost, Cpu, Network, Time};
use ramet_protocol::size::GIB;
use ramet_store::ledger::{Consumption, Ledger};

fn ledger(words: &str) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.change(&words.parse().unwrap());
    ledger
}

#[test]
fn cost_is_the_same_in_any_number_of_steps_and_never_overflows() {
    let toml = "[rates]\nvcpuHour = 0.1\nmemoryGibHour = '0.000000007'\ncpuHour = 1\nnetworkGib = 0.09";
    let rates = Config::parse(toml).unwrap().rates;
    let mut ledger = Ledger::default();
    let step =
        Consumption { cpus: 3, memory_bytes: 2 * GIB, running_millis: 36, cpu_millis: 18, network_bytes: 0 };
    (0..100_000).for_each(|_| ledger.charge(step, &rates));
    (0..1 << 15).for_each(|_| {
        ledger.charge(Consumption { network_bytes: 1 << 15, ..Consumption::default() }, &rates)
    });
    assert_eq!(Money(ledger.used(Cost)).to_string(), "0.890000014");

    let most = u64::MAX;
    let rate = Money(u64::MAX);
    let all = Consumption {
        cpus: 32,
        memory_bytes: most,
        running_millis: most,
        cpu_millis: most,
        network_bytes: most,
    };
    ledger.charge(all, &Rates { vcpu_hour: rate, memory_gib_hour: rate, cpu_hour: rate, network_gib: rate });
    ledger.spend(rate);
    assert_eq!([Time, Cpu, Network, Cost].map(|kind| ledger.used(kind)), [most; 4]);
}

#[test]
fn a_wrong_rate_is_refused_by_name() {
    for (toml, words) in
        [("rates.cpuHour = -1", "rates.cpuHour: \"-1\""), ("rates.gpu = 1", "unknown key `gpu`")]
    {
        let message = Config::parse(toml).unwrap_err().message;
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_priced_network_stops_where_the_money_does() {
    let rates = Rates { network_gib: "2".parse().unwrap(), ..Rates::default() };
    let mut ledger = ledger("cost=1");
    assert_eq!((ledger.network_left(&Rates::default()), ledger.network_left(&rates)), (None, Some(GIB / 2)));
    ledger.charge(Consumption { network_bytes: GIB / 2, ..Consumption::default() }, &rates);
    ledger.settle(0);
    assert_eq!((ledger.network_left(&rates), ledger.reached().unwrap().kind), (Some(0), Cost));
}

#[test]
fn the_grace_period_starts_once_and_ends_only_when_every_limit_is_raised() {
    let mut ledger = ledger("time=10s,cpu=1s,grace=5s");
    let mut after = |now, words: &str, running_millis, cpu_millis| {
        ledger.change(&words.parse().unwrap());
        ledger
            .charge(Consumption { running_millis, cpu_millis, ..Consumption::default() }, &Rates::default());
        ledger.settle(now);
        ledger.reached().map(|reached| (reached.kind, reached.deadline))
    };
    assert_eq!(after(1000, "forks=none", 9999, 999), None);
    assert_eq!(after(2000, "forks=none", 1, 0), Some((Time, 7000)));
    assert_eq!(after(3000, "time=1h", 0, 1), Some((Cpu, 7000)));
    assert_eq!(after(4000, "cpu=none", 0, 0), None);
    assert_eq!(after(9000, "time=1s", 0, 0), Some((Time, 14_000)));
}
