group: xnli5 # cfbench's own choice of five
task: [xnli_en, xnli_de, xnli_fr, xnli_ru, xnli_tr]
