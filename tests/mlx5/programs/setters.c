/* Builds work requests with mlx5dv.h's own setters and structs, for comparing with the encoder's.
 *
 * Its input is a file of `Request`s. For each it prints a byte count, of 16 bits, and those bytes.
 */
#define _GNU_SOURCE
#include <infiniband/mlx5dv.h>
#include <stdio.h>
#include <string.h>

enum { SEND, WRITE, READ, FETCH_ADD, COMPARE_SWAP };
enum { CONNECTED, DYNAMIC, DATAGRAM };

typedef struct {
    uint64_t verb, way, signal, carried, index, qp, immediate;
    uint64_t address, len, lkey, remote, rkey, operand, compare, target, key;
    struct mlx5_wqe_av path;
    char bytes[256];
} Request;

static void set_way(struct mlx5_wqe_datagram_seg *seg, Request *it)
{
    struct mlx5_wqe_av *path = &it->path;
    mlx5dv_set_dgram_seg(seg, it->way == DYNAMIC ? it->key : 0, it->target, 1, path->stat_rate_sl,
                         path->fl_mlid, be16toh(path->rlid), path->rmac, path->tclass, path->hop_limit,
                         be32toh(path->grh_gid_fl), path->rgid);
    if (it->way == DATAGRAM) seg->av.key.qkey.qkey = htobe32(it->key);
}

static uint16_t build(char *wqe, Request *it)
{
    static const uint8_t opcodes[] = {
        [SEND] = MLX5_OPCODE_SEND_IMM, [WRITE] = MLX5_OPCODE_RDMA_WRITE, [READ] = MLX5_OPCODE_RDMA_READ,
        [FETCH_ADD] = MLX5_OPCODE_ATOMIC_FA, [COMPARE_SWAP] = MLX5_OPCODE_ATOMIC_CS,
    };
    char *at = wqe + sizeof(struct mlx5_wqe_ctrl_seg);
#define NEXT(type) ((struct type *)((at += sizeof(struct type)) - sizeof(struct type)))
    if (it->way != CONNECTED) set_way(NEXT(mlx5_wqe_datagram_seg), it);
    if (it->verb != SEND)
        *NEXT(mlx5_wqe_raddr_seg) = (struct mlx5_wqe_raddr_seg){.raddr = htobe64(it->remote), .rkey = htobe32(it->rkey)};
    if (it->verb >= FETCH_ADD)
        *NEXT(mlx5_wqe_atomic_seg) = (struct mlx5_wqe_atomic_seg){
            .swap_add = htobe64(it->operand), .compare = htobe64(it->verb == COMPARE_SWAP ? it->compare : 0),
        };
    if (it->len && it->carried) {
        NEXT(mlx5_wqe_inl_data_seg)->byte_count = htobe32(it->len | MLX5_INLINE_SEG);
        at = mempcpy(at, it->bytes, it->len);
    } else if (it->len) {
        mlx5dv_set_data_seg(NEXT(mlx5_wqe_data_seg), it->len, it->lkey, it->address);
    }
    uint8_t opcode = it->way == DATAGRAM ? MLX5_OPCODE_SEND : opcodes[it->verb];
    mlx5dv_set_ctrl_seg((void *)wqe, it->index, opcode, 0, it->qp, it->signal ? MLX5_WQE_CTRL_CQ_UPDATE : 0,
                        (at - wqe + 15) / 16, 0, opcode == MLX5_OPCODE_SEND_IMM ? htobe32(it->immediate) : 0);
    return at - wqe;
}

int main(void)
{
    for (Request request; fread(&request, sizeof request, 1, stdin);) {
        _Alignas(16) char wqe[512] = {0};
        uint16_t len = build(wqe, &request);
        fwrite(&len, sizeof len, 1, stdout);
        fwrite(wqe, len, 1, stdout);
    }
}
