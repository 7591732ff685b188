OPENQASM 3.0;
include "stdgates.inc";

// Every input is trained, unless it is named x0, x1, ...: those take the features of a row.
input float[64] w0; input float[64] w1; input float[64] w2; input float[64] w3;
input float[64] w4; input float[64] w5; input float[64] w6; input float[64] w7;
input float[64] w8; input float[64] w9; input float[64] w10; input float[64] w11;
input float[64] w12; input float[64] w13; input float[64] w14; input float[64] w15;
qubit[4] q;

ry(w0) q[0]; ry(w1) q[1]; ry(w2) q[2]; ry(w3) q[3];
cx q[2], q[3]; cx q[1], q[2]; cx q[0], q[1];
ry(w4) q[0]; ry(w5) q[1]; ry(w6) q[2]; ry(w7) q[3];
cx q[2], q[3]; cx q[1], q[2]; cx q[0], q[1];
ry(w8) q[0]; ry(w9) q[1]; ry(w10) q[2]; ry(w11) q[3];
cx q[2], q[3]; cx q[1], q[2]; cx q[0], q[1];
cry(w12) q[0], q[1]; cry(w13) q[1], q[2]; cry(w14) q[2], q[3]; cry(w15) q[3], q[0];
