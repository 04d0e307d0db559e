use ucs::Status;
use ucs::config::{AllowList, Count, Settings, Size, Source, Table, TableInfo};

ucs::config_table! {
    /// InfiniBand
    pub struct IbConfig {
        prefix: "IB_",
        /// The size of a bounce buffer.
        /// It includes the header.
        SEG_SIZE => seg_size: Size = "1k",
        /// The service level.
        SL => sl: u32 = "0",
    }
}

ucs::config_table! {
    /// Reliable connections
    pub struct RcConfig {
        prefix: "RC_",
        parent: ib: IbConfig { SEG_SIZE = "2k", SL = "1" },
        /// The most operations in flight.
        MAX_OP => max_op: Count = "inf",
    }
}

ucs::config_table! {
    /// Reliable connections on mlx5
    pub struct Mlx5Config {
        prefix: "RC_MLX5_",
        parent: rc: RcConfig { SEG_SIZE = "4k" },
    }
}

ucs::config_table! {
    /// Context
    pub struct ContextConfig {
        prefix: "",
        /// The transports to use.
        TLS => tls: AllowList = "all",
        /// A name for listings.
        NAME => name: String = "",
    }
}

pub const TABLES: &[&TableInfo] = &[ContextConfig::INFO, Mlx5Config::INFO];

pub fn from_env(pairs: &[(&str, &str)]) -> Settings {
    Settings::from_env(pairs.iter().copied(), Some("APP"), None).unwrap()
}

pub fn service_level(settings: &Settings) -> u32 {
    settings.read::<Mlx5Config>().unwrap().rc.ib.sl
}

#[test]
fn the_nearest_table_gives_the_default() {
    let defaults = [
        IbConfig::default(),
        RcConfig::default().ib,
        Mlx5Config::default().rc.ib,
    ];
    assert_eq!(
        defaults.map(|ib| (ib.seg_size.bytes(), ib.sl)),
        [(1024, 0), (2048, 1), (4096, 1)]
    );
}

#[test]
fn the_most_specific_key_wins() {
    let pairs = [
        ("UCX_RC_MLX5_SL", "5"),
        ("UCX_RC_SL", "4"),
        ("UCX_IB_SL", "3"),
        ("UCX_SL", "2"),
    ];
    let levels = [0, 1, 2, 3, 4].map(|skip| service_level(&from_env(&pairs[skip..])));
    assert_eq!(levels, [5, 4, 3, 2, 1]);
    assert_eq!(from_env(&pairs).read::<IbConfig>().unwrap().sl, 3);
}

#[test]
fn a_later_source_wins_over_a_more_specific_key() {
    let mut settings = from_env(&[
        ("UCX_RC_MLX5_SL", "5"),
        ("APP_UCX_IB_SL", "6"),
        ("OTHER_UCX_RC_SL", "9"),
    ]);
    assert_eq!(service_level(&settings), 6);
    for (key, level) in [("sl", 7), (" ucx_Sl ", 8), ("rc-sl", 9)] {
        settings.set(key, &level.to_string());
        assert_eq!(service_level(&settings), level);
    }
}

#[test]
fn a_bad_value_is_named_with_its_key_and_grammar() {
    let settings = from_env(&[("UCX_IB_SEG_SIZE", "8 kilos")]);
    let error = settings.read::<Mlx5Config>().unwrap_err();
    assert_eq!(error.status(), Status::InvalidParam);
    assert_eq!(
        error.to_string(),
        "invalid value \"8 kilos\" for UCX_IB_SEG_SIZE (from the environment); \
         expected <number>[b|k|m|g|t] | inf"
    );
    assert_eq!(settings.check(TABLES), Err(error));
    assert_eq!(settings.check(&[ContextConfig::INFO]), Ok(()));
}

#[test]
fn keys_are_known_ignored_or_unknown() {
    let keys = [
        "UCX_RC_MAX_OP",
        "UCX_TSL",
        "UCX_RC_SEGSIZE",
        "UCX_QWERTYUIOP",
        "UCX_MEM_EVENTS",
        "UCX_DC_MLX5_NUM_DCI",
        "UCX_CUDA_IPC_CACHE",
        "UCX_HOME",
        "UCX_TCP_NODLAY",
        "PATH",
    ];
    let settings = from_env(&keys.map(|key| (key, "1")));
    assert!(Settings::is_known("rc_max_op", TABLES) && !Settings::is_known("UD_SL", TABLES));
    assert_eq!(
        settings.ignored(TABLES),
        [
            "UCX_CUDA_IPC_CACHE",
            "UCX_DC_MLX5_NUM_DCI",
            "UCX_HOME",
            "UCX_MEM_EVENTS"
        ]
    );
    assert_eq!(
        settings.describe_unknown(TABLES).unwrap(),
        "unknown settings: UCX_QWERTYUIOP, UCX_RC_SEGSIZE (did you mean UCX_RC_SEG_SIZE?), \
         UCX_TCP_NODLAY, UCX_TSL (did you mean UCX_TLS?)"
    );
    assert_eq!(
        from_env(&[("UCX_TLS", "tcp")]).describe_unknown(TABLES),
        None
    );
}

#[test]
fn entries_list_each_key_once_with_its_source() {
    let entries = from_env(&[("UCX_SEG_SIZE", " 8K ")]).entries(&[Mlx5Config::INFO; 2]);
    assert_eq!(
        ucs::config::render_env(&entries, false),
        "UCX_RC_MLX5_MAX_OP=inf\nUCX_RC_MLX5_SEG_SIZE=8K\nUCX_RC_MLX5_SL=1\n"
    );
    let [unset, set, _] = &entries[..] else {
        panic!("{entries:?}")
    };
    assert_eq!(
        (&unset.source, &set.source),
        (&Source::Default, &Source::Environment)
    );
    assert_eq!(
        (set.table, set.default),
        ("Reliable connections on mlx5", "4k")
    );
    assert_eq!(
        set.help,
        "The size of a bounce buffer.\nIt includes the header."
    );
}
