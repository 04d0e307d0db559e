//! The direct transports on the stand-in, where a test needs its counts or its faults.

#[test]
#[ignore = "needs the headers of libibverbs-dev"]
fn the_stand_in_rejects_what_a_card_would() {
    let program = mlx5_tests::program("rejections");
    assert!(
        std::process::Command::new(program)
            .status()
            .unwrap()
            .success()
    );
}
