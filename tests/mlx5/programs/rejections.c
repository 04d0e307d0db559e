/* Shows that the stand-in takes a correct request, and rejects each wrong one as a card would. */
#define _GNU_SOURCE
#include <infiniband/mlx5dv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #holds), exit(1)))

typedef enum {
    NOTHING, LOCAL_KEY, LOCAL_RANGE, REMOTE_KEY, REMOTE_RANGE, EMPTY_SEGMENT, LOW_COUNT, HIGH_COUNT,
    INDEX, QP_NUMBER, SIZE, NOT_READY, DC_KEY, SHORT_VECTOR, MISTAKES,
} Mistake;

static const uint8_t EXPECTED[MISTAKES] = {
    [LOCAL_KEY ... LOCAL_RANGE] = MLX5_CQE_SYNDROME_LOCAL_PROT_ERR,
    [REMOTE_KEY ... REMOTE_RANGE] = MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR,
    [EMPTY_SEGMENT] = MLX5_CQE_SYNDROME_LOCAL_PROT_ERR,
    [LOW_COUNT ... NOT_READY] = MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR,
    [DC_KEY] = MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR,
    [SHORT_VECTOR] = MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR,
};

static struct ibv_pd *pd;
static uint16_t lid;

static struct ibv_qp *make(struct ibv_cq *cq, struct ibv_srq *srq, enum mlx5dv_dc_type type)
{
    struct ibv_qp_init_attr_ex init = {
        .send_cq = cq, .recv_cq = cq, .srq = srq, .cap = {.max_send_wr = 4, .max_send_sge = 1},
        .qp_type = IBV_QPT_DRIVER, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd,
    };
    struct mlx5dv_qp_init_attr more = {MLX5DV_QP_INIT_ATTR_MASK_DC, 0, {type, {type == MLX5DV_DCTYPE_DCT ? 7 : 0}}, 0};
    struct ibv_qp *qp = mlx5dv_create_qp(pd->context, &init, &more);
    CHECK(qp);
    return qp;
}

static int move(struct ibv_qp *qp, enum ibv_qp_state state, int mask)
{
    struct ibv_qp_attr attr = {
        .qp_state = state, .port_num = 1, .path_mtu = IBV_MTU_1024, .ah_attr = {.port_num = 1},
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
    };
    return ibv_modify_qp(qp, &attr, mask | IBV_QP_STATE);
}

/* Writes one word from an initiator to a target, and returns the syndrome. */
static uint8_t attempt(Mistake mistake)
{
    uint64_t words[2] = {42, 0};
    struct ibv_mr *mr = ibv_reg_mr(pd, words, sizeof words, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    struct ibv_cq *cq = ibv_create_cq(pd->context, 15, NULL, NULL, 0);
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {1, 1, 0}});
    struct ibv_qp *target = make(cq, srq, MLX5DV_DCTYPE_DCT), *qp = make(cq, NULL, MLX5DV_DCTYPE_DCI);
    int init = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    int rts = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
    CHECK(move(target, IBV_QPS_INIT, init) && !move(target, IBV_QPS_INIT, init | IBV_QP_ACCESS_FLAGS));
    CHECK(!target->qp_num && !move(target, IBV_QPS_RTR, IBV_QP_MIN_RNR_TIMER | IBV_QP_AV | IBV_QP_PATH_MTU));
    CHECK(move(qp, IBV_QPS_INIT, init | IBV_QP_ACCESS_FLAGS) && !move(qp, IBV_QPS_INIT, init));
    CHECK(move(qp, IBV_QPS_RTS, rts) && !move(qp, IBV_QPS_RTR, IBV_QP_PATH_MTU));
    CHECK(mistake == NOT_READY || !move(qp, IBV_QPS_RTS, rts));

    struct mlx5dv_qp sends = {0};
    struct mlx5dv_cq completions = {0};
    struct mlx5dv_obj views = {.qp = {qp, &sends}, .cq = {cq, &completions}};
    CHECK(!mlx5dv_init_obj(&views, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ));
    struct {
        struct mlx5_wqe_ctrl_seg ctrl;
        struct mlx5_wqe_datagram_seg way;
        struct mlx5_wqe_raddr_seg remote;
        struct mlx5_wqe_data_seg data;
    } *wqe = sends.sq.buf;
    uint8_t zeros[16] = {0};
    mlx5dv_set_ctrl_seg(&wqe->ctrl, mistake == INDEX ? 0xffff : 0, MLX5_OPCODE_RDMA_WRITE, 0,
                        qp->qp_num + (mistake == QP_NUMBER), MLX5_WQE_CTRL_CQ_UPDATE, mistake == SIZE ? 4 : 6, 0, 0);
    mlx5dv_set_dgram_seg(&wqe->way, 7 + (mistake == DC_KEY), target->qp_num, mistake != SHORT_VECTOR, 0, 0, lid,
                         zeros, 0, 0, 0, zeros);
    wqe->remote.raddr = htobe64((uintptr_t)&words[1] + (mistake == REMOTE_RANGE));
    wqe->remote.rkey = htobe32(mr->rkey + (mistake == REMOTE_KEY));
    mlx5dv_set_data_seg(&wqe->data, mistake == EMPTY_SEGMENT ? 0 : 8, mr->lkey + (mistake == LOCAL_KEY),
                        (uintptr_t)words - (mistake == LOCAL_RANGE));
    sends.dbrec[MLX5_SND_DBR] = htobe32(mistake == LOW_COUNT ? 1 : mistake == HIGH_COUNT ? sends.sq.wqe_cnt + 1 : 2);

    /* The record alone starts nothing. */
    struct mlx5_cqe64 *cqe = completions.buf;
    usleep(5000);
    CHECK(mlx5dv_get_cqe_opcode(cqe) == MLX5_CQE_INVALID);
    __atomic_store_n((uint64_t *)sends.bf.reg, *(uint64_t *)wqe, __ATOMIC_RELEASE);
    while (__atomic_load_n(&cqe->op_own, __ATOMIC_ACQUIRE) >> 4 == MLX5_CQE_INVALID) usleep(100);
    bool failed = mlx5dv_get_cqe_opcode(cqe) == MLX5_CQE_REQ_ERR;
    CHECK(words[1] == (failed ? 0 : 42));
    CHECK(!ibv_destroy_qp(qp) && !ibv_dereg_mr(mr));
    return failed ? ((struct mlx5_err_cqe *)cqe)->syndrome : 0;
}

int main(void)
{
    struct ibv_port_attr port;
    alarm(120);
    pd = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[0]));
    CHECK(!ibv_query_port(pd->context, 1, &port));
    lid = port.lid;
    for (Mistake mistake = NOTHING; mistake < MISTAKES; mistake++) {
        uint8_t syndrome = attempt(mistake);
        if (syndrome != EXPECTED[mistake]) return fprintf(stderr, "mistake %d gave %#x\n", mistake, syndrome), 1;
    }
}
